"""What a chain is, and its forward and backward passes."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tremula.kernels.chains import operators
from tremula.kernels.chains.operators import Activation, Axis, Kind


class Layer(enum.Enum):
    NONE = enum.auto()
    POINTWISE = enum.auto()
    DEPTHWISE = enum.auto()
    MAX_POOL = enum.auto()


class Over(enum.Enum):
    """What statistics are taken over."""

    LANE = enum.auto()
    IMAGE = enum.auto()
    NOTHING = enum.auto()
    """They are given."""


class Norm(NamedTuple):
    over: Over
    groups: int
    eps: float


class Link(NamedTuple):
    """A layer, a normalisation and an activation. Only the last link may lack the normalisation."""

    layer: Layer = Layer.NONE
    window: tuple[Axis, ...] = ()
    norm: Norm | None = None
    activation: Activation = Activation()


class Weights(NamedTuple):
    """A link's operands, or their gradients."""

    kernel: Any = None
    bias: Any = None
    scale: Any = None
    shift: Any = None
    mean: Any = None
    variance: Any = None


@dataclass(frozen=True)
class Chain:
    """Call it with a map, a gate, a factor and a residual, and then each link's ``Weights``.

    The gate multiplies each image's channels first. The factor, which gets no gradient, multiplies
    them after the last normalisation, and the residual is added next. It returns the map, its mean
    over pixels if ``pooled``, and the mean and variance of each normalisation that measures them.
    """

    links: tuple[Link, ...]
    pooled: bool = False

    def __call__(self, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
        (gate, factor, residual), weights = operands[:3], operands[3:]
        lanes, batch, channels = x.shape[:3]
        gate = None if gate is None else gate.reshape(lanes * batch, channels)
        factor = None if factor is None else factor.reshape(lanes * batch, 1, -1)
        residual = None if residual is None else _as_map(residual)
        y, *rest = _Passes.apply(self, lanes, _as_map(x), gate, factor, residual, *weights)
        y = y.squeeze(1) if x.dim() == 4 else y
        y = y.unflatten(0, (lanes, batch)).movedim(-1, 2)
        return [y, *(each.view(lanes, -1) for each in rest)]


def _as_map(x: Tensor) -> Tensor:
    x = x.movedim(2, -1).contiguous().flatten(0, 1)
    return x.unsqueeze(1) if x.dim() == 3 else x


class _Map(NamedTuple):
    """A map that its reader must still normalise and activate."""

    data: Tensor
    table: Tensor | None = None
    activation: Activation = Activation()
    fixed: bool = False
    """Whether the table is independent of the data, so that a reader can finish the gradient."""

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.data, self.table, *self.activation


class _Gradient(NamedTuple):
    """A gradient on its way back through a normalisation."""

    data: Tensor
    sums: Any = None
    finished: bool = True
    """Whether it is already that of the normalisation's operand."""
    clamp: Activation = Activation()
    """What it must still go back through first."""
    terms: Tensor | None = None

    def arguments(self, operand: Tensor) -> tuple[Any, ...]:
        unfinished = (None, None) if self.finished else (operand, self.terms)
        return self.data, *unfinished, *self.clamp


_Step = Callable[[_Gradient], tuple[_Gradient, Sequence[Tensor | None]]]
"""Takes a gradient back, and also returns those of the operands that it passes."""


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, chain: Chain, lanes: int, *operands: Any) -> tuple[Tensor, ...]:
        x, gate, factor, residual, *flat = operands
        size, needs = len(Weights._fields), context.needs_input_grad
        current = _Map(x) if gate is None else _gated(x, gate)
        context.steps, statistics = [], []
        for number, link in enumerate(chain.links):
            weights = Weights(*flat[number * size : (number + 1) * size])
            start = len(needs) - len(flat) + number * size
            wanted = Weights(*needs[start : start + size])
            images = {Over.LANE: lanes, Over.IMAGE: len(x), Over.NOTHING: 0}
            sets = images[link.norm.over] if link.norm else 0
            for_input = needs[2] or needs[3] or any(needs[-len(flat) : start])
            y, moments, layer = _layer(link, current, weights, sets, for_input, wanted)
            current, norm = _Map(y), None
            if link.norm:
                ending = (factor, chain.pooled) if number == len(chain.links) - 1 else (None, False)
                table, measured, norm = _norm(link.norm, y, moments, weights, *ending)
                current = _Map(y, table, link.activation, fixed=not sets)
                statistics += measured
            if for_input or any(wanted):
                context.steps.append((layer, norm, wanted))
        context.mark_non_differentiable(*statistics)
        context.last, context.residual, context.pooled = current, residual, chain.pooled
        if current.table is None:
            return current.data, *statistics
        y, sums = operators.activate(*current.arguments, residual, chain.pooled)
        pooled = [(sums[:, 0] / _pixels(y)).float()] if chain.pooled else []
        return y, *pooled, *statistics

    @staticmethod
    def backward(context: Any, incoming: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
        spread = others[0] / _pixels(incoming) if context.pooled else None
        gradient = _unactivate(incoming.contiguous(), spread, context.last, context.residual)
        of_residual = None if context.residual is None else gradient.data
        of_weights: list[Tensor | None] = []
        for layer, norm, wanted in reversed(context.steps):
            if norm:
                gradient, (scale, shift, bias) = norm(gradient)
            else:
                scale = shift = None
                bias = _channel_sums(gradient.data) if wanted.bias else None
            gradient, (kernel,) = layer(gradient)
            found = zip(Weights(kernel, bias, scale, shift), wanted, strict=True)
            of_weights[:0] = [each if needed else None for each, needed in found]
        of_weights[:0] = [None] * (len(context.needs_input_grad) - 6 - len(of_weights))
        of_input = gradient.data if context.needs_input_grad[2] else None
        of_gate = gradient.sums[:, 1].float() if context.needs_input_grad[3] else None
        return None, None, of_input, of_gate, None, of_residual, *of_weights


def _pixels(x: Tensor) -> int:
    return math.prod(x.shape[1:-1])


def _channel_sums(x: Tensor) -> Tensor:
    return operators.channel_moments(x, 1)[0, 0].float()


def _gated(x: Tensor, gate: Tensor) -> _Map:
    zeros = torch.zeros_like(gate)
    return _Map(x, torch.stack([zeros, gate, zeros], 1), fixed=True)


def _layer(
    link: Link, x: _Map, weights: Weights, sets: int, for_input: bool, wanted: Weights
) -> tuple[Tensor, Tensor | None, _Step]:
    """The result, its moments if there are ``sets``, and the way back."""
    kernel, moments = weights.kernel, None
    if link.layer is Layer.POINTWISE:
        y, moments = operators.pointwise(*x.arguments, kernel, weights.bias, sets)
    elif link.layer is Layer.DEPTHWISE:
        y, moments = operators.depthwise(*x.arguments, kernel, weights.bias, sets, *link.window)
    elif link.layer is Layer.MAX_POOL:
        y, winners = operators.max_pool(*x.arguments, *link.window)
    else:
        y = x.data
    if sets and moments is None:
        moments = operators.channel_moments(y, sets)

    def back(gradient: _Gradient) -> tuple[_Gradient, Sequence[Tensor | None]]:
        given, operands, of_kernel = gradient.arguments(y), (*x.arguments, x.fixed), None
        if link.layer is Layer.POINTWISE:
            data, sums, of_kernel = operators.pointwise_backward(
                *given, *operands, kernel, for_input, wanted.kernel
            )
        elif link.layer is Layer.DEPTHWISE:
            data, sums, of_kernel = operators.depthwise_backward(
                *given, *operands, kernel, *link.window
            )
        else:
            data, sums = (
                gradient.data if gradient.finished else operators.norm_backward(*given),
                None,
            )
            if link.layer is Layer.MAX_POOL:
                data, sums = operators.max_pool_backward(data, winners, *operands, *link.window)
        return _Gradient(data, sums, x.fixed), [of_kernel]

    return y, moments if sets else None, back


def _norm(
    norm: Norm,
    y: Tensor,
    moments: Tensor | None,
    weights: Weights,
    factor: Tensor | None,
    pooled: bool,
) -> tuple[Tensor, list[Tensor], _Step]:
    """The table, the statistics that were measured, and the way back.

    With a factor, or for pooling, the table makes each image a set.
    """
    apart = pooled or factor is not None
    affine = (weights.scale, weights.shift, norm.eps)
    count = len(y) * _pixels(y) // (1 if moments is None else len(moments))
    if moments is None:
        variance, measured = weights.variance, []
        table = operators.fixed_norm_table(weights.mean, variance, *affine)
    else:
        table, *measured = operators.norm_table(moments, norm.groups, count, *affine)
        variance = measured[1]

    def by_image(table: Tensor) -> Tensor:
        table = table.unsqueeze(1).expand(-1, len(y) // len(table), -1, -1).flatten(0, 1)
        if factor is None:
            return table
        return torch.cat([table[:, :1], table[:, 1:3] * factor, table[:, 3:]], 1)

    def back(gradient: _Gradient) -> tuple[_Gradient, Sequence[Tensor | None]]:
        sums = gradient.sums if factor is None else gradient.sums * factor
        sums = sums.unflatten(0, (len(table), -1)).sum(1) if apart else sums
        terms, *of_weights = operators.norm_table_backward(
            sums, moments, table, variance, count, weights.scale, norm.eps
        )
        return gradient._replace(terms=terms if factor is None else by_image(terms)), of_weights

    return by_image(table) if apart else table, measured, back


def _unactivate(
    incoming: Tensor, spread: Tensor | None, last: _Map, residual: Tensor | None
) -> _Gradient:
    if last.table is None:
        return _Gradient(incoming)
    kind = last.activation.kind
    scaled = last.fixed and residual is None
    # The next reader can apply a clamp's derivative again, for less than it costs to store.
    redone = kind == Kind.NONE or (kind in (Kind.RELU, Kind.CLAMP) and residual is None)
    stored = scaled or spread is not None or not redone
    residual = None if kind == Kind.NONE else residual
    data, sums = operators.activate_backward(
        incoming, None, spread, *last.arguments, residual, scaled, stored
    )
    if stored:
        return _Gradient(data, sums, scaled)
    return _Gradient(incoming, sums, False, last.activation)
