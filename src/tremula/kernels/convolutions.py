"""Dense convolutions of images, and their gradients: by Winograd's method, or as products."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels import products
from tremula.kernels.library import Library, kernel_operator
from tremula.kernels.rows import (
    CALL,
    MULTIPLICATION,
    Match,
    Row,
    Site,
    Stage,
    are_float32,
    arguments,
    at,
    results,
    with_strides_of,
)

aten = torch.ops.aten
_WINDOWS, _WINOGRAD = Library("convolutions.cpp"), Library("winograd.cpp")
_SETTINGS = "int[] stride, int[] padding, int[] dilation, int groups, bool winograd"
_FEW_CHANNELS = 16
_SHORTEST_ROW, _LONGEST_ROW = 16, 1024
"""Of pixels, for it to be one segment of a tile."""
_FEWEST_IN_A_GROUP = 16


@dataclass(frozen=True)
class Geometry:
    """Of a plain convolution. Shapes have channels second, as in PyTorch."""

    input: Sequence[int]
    weight: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @classmethod
    def of(cls, a: dict[str, Any], input: Sequence[int]) -> "Geometry":
        """From a call's arguments, in which one number may serve both axes."""
        stride, padding, dilation = (
            list(a[name]) * (3 - len(a[name])) for name in ("stride", "padding", "dilation")
        )
        return cls(input, value(a["weight"]).shape, stride, padding, dilation, a["groups"])

    @property
    def output(self) -> list[int]:
        axes = zip(self.input[2:], self.weight[2:], *self.settings[:3], strict=True)
        sizes = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes]
        return [self.input[0], self.weight[0], *sizes]

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, self.groups

    @property
    def multiplications(self) -> int:
        return math.prod(self.output) * math.prod(self.weight[1:])

    @property
    def has_few_channels(self) -> bool:
        """A tap's sum is then too short. But a row of taps is adjacent in memory."""
        return self.groups == 1 and self.dilation[1] == 1 and self.weight[1] < _FEW_CHANNELS

    def patches(self, side: int = 4) -> int:
        """Squares of the result, for Winograd's method."""
        sizes = zip(self.output[2:], self.dilation, strict=True)
        return self.input[0] * math.prod(
            gap * math.ceil(size / (side * gap)) for size, gap in sizes
        )

    def for_kernel(self, steps: Sequence[int] = (0,) * 4, join_taps: bool = False) -> Any:
        """As ``struct Convolution``. Joined, a row of taps is one tap with more channels."""
        (filters, channels, *taps), output = self.weight, self.output
        if join_taps:
            channels, taps = channels * taps[1], [taps[0], 1]
        numbers = [self.input[0], self.groups, channels, filters // self.groups, self.input[1]]
        numbers += (steps[1], steps[0])
        for axis in zip(
            self.input[2:], output[2:], taps, *self.settings[:3], steps[2:], strict=True
        ):
            numbers += axis
        return (ctypes.c_int64 * len(numbers))(*numbers)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def empty_image(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)


def with_joined_taps(x: Tensor, g: Geometry) -> tuple[Tensor, Geometry, bool]:
    """With few channels, the image is padded so that a row of taps can be read as one."""
    if not g.has_few_channels:
        return channels_last(x), g, False
    if pad := g.padding[1]:
        padded = empty_image(x, (*x.shape[:3], x.shape[3] + 2 * pad)).zero_()
        padded[..., pad:-pad] = x
        x = padded
    return channels_last(x), replace(g, input=x.shape, padding=(g.padding[0], 0)), True


@kernel_operator(f"(Tensor x, Tensor weight, Tensor? bias, {_SETTINGS}) -> Tensor")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    g, weight = Geometry(x.shape, weight.shape, *settings[:-1]), channels_last(weight)
    y, bias = empty_image(x, g.output), None if bias is None else bias.contiguous()
    if settings[-1]:
        _WINOGRAD.forward(g.for_kernel(weight_steps(weight)), channels_last(x), weight, 0, bias, y)
    else:
        x, g, joined = with_joined_taps(x, g)
        _WINDOWS.forward(g.for_kernel(weight_steps(weight), joined), x, weight, bias, y)
    return y


def weight_steps(weight: Tensor) -> tuple[int, ...]:
    """Its strides with channels last, which PyTorch leaves open for an axis of one."""
    _, channels, height, width = weight.shape
    return height * width * channels, 1, width * channels, channels


@kernel_operator(f"(Tensor dy, Tensor weight, Tensor? bias, int[] shape, {_SETTINGS}) -> Tensor")
def convolution_input_gradient(
    dy: Tensor, weight: Tensor, bias: Tensor | None, shape: list[int], *settings: Any
) -> Tensor:
    """Also a transposed convolution, which is why there is a bias."""
    g, weight = Geometry(shape, weight.shape, *settings[:-1]), channels_last(weight)
    dx, bias = empty_image(dy, shape), None if bias is None else bias.contiguous()
    if settings[-1]:
        padding = [2 * gap - pad for gap, pad in zip(g.dilation, g.padding, strict=True)]
        turned = (shape[1], len(weight) // g.groups, 3, 3)
        filter_step, channel_step, down, across = weight_steps(weight)
        back = replace(g, input=dy.shape, weight=turned, padding=padding)
        geometry = back.for_kernel((channel_step, filter_step, -down, -across))
        _WINOGRAD.forward(geometry, channels_last(dy), weight, 2 * (down + across), bias, dx)
    else:
        _WINDOWS.input_gradient(
            g.for_kernel(weight_steps(weight)), channels_last(dy), weight, bias, dx
        )
    return dx


@kernel_operator(f"(Tensor x, Tensor dy, int[] shape, {_SETTINGS}) -> Tensor")
def convolution_weight_gradient(x: Tensor, dy: Tensor, shape: list[int], *settings: Any) -> Tensor:
    g, dw = Geometry(x.shape, shape, *settings[:-1]), empty_image(x, shape)
    if settings[-1] and dy.numel():
        _WINOGRAD.weight_gradient(g.for_kernel(), channels_last(x), channels_last(dy), dw)
    elif not dy.numel():
        dw.zero_()
    else:
        x, g, joined = with_joined_taps(x, g)
        geometry, dy = g.for_kernel(join_taps=joined), channels_last(dy)
        if joined and _SHORTEST_ROW <= dy.shape[3] <= _LONGEST_ROW:
            turned = dw.new_empty(*shape[2:], shape[1], shape[0])
            _WINDOWS.narrow_weight_gradient(geometry, x, dy, turned)
            dw.copy_(turned.permute(3, 2, 0, 1))
        else:
            _WINDOWS.weight_gradient(geometry, x, dy, dw)
    return dw


@dataclass(frozen=True)
class _Method:
    """A convolution's three products, as functions of tensors."""

    forward: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    input_gradient: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    weight_gradient: Callable[[Tensor, Tensor], Tensor]
    share: float
    """Of the time that PyTorch's operator takes."""

    @classmethod
    def of_kernels(cls, g: Geometry, winograd: bool, share: float) -> "_Method":
        settings = (*g.settings, winograd)
        return cls(
            lambda *operands: convolution(*operands, *settings),
            lambda *operands: convolution_input_gradient(*operands, g.input, *settings),
            lambda *operands: convolution_weight_gradient(*operands, g.weight, *settings),
            share,
        )


def _by_windows(g: Geometry) -> _Method | None:
    narrow = g.groups > 1 and min(g.weight[0] // g.groups, g.weight[1]) < _FEWEST_IN_A_GROUP
    return None if narrow else _Method.of_kernels(g, False, 0.85)


def _by_winograd(g: Geometry) -> _Method | None:
    if (*g.weight[2:], *g.stride) != (3, 3, 1, 1) or not _by_windows(g):
        return None
    patches, filters, channels = g.patches(), g.weight[0] // g.groups, g.weight[1]
    # Transforming a number costs as much as some twenty multiplications.
    transforms = 20 * (patches * (channels + filters) + channels * filters)
    work = 36 * g.groups * (patches * channels * filters + transforms)
    return _Method.of_kernels(g, True, work / g.multiplications)


def _by_products(g: Geometry) -> _Method | None:
    if (*g.weight[2:], *g.stride, *g.padding, g.groups) != (1, 1, 1, 1, 0, 0, 1):
        return None

    def rows(x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(0, 2)

    def image(x: Tensor) -> Tensor:
        return x.unflatten(0, (g.input[0], *g.input[2:])).permute(0, 3, 1, 2)

    return _Method(
        lambda x, weight, bias: image(products.product(rows(x), weight.flatten(1).t(), bias)),
        lambda dy, weight, bias: image(products.product(rows(dy), weight.flatten(1), bias)),
        lambda x, dy: products.product(rows(dy).t(), rows(x), None).view(g.weight),
        0.8,
    )


def _match(choose: Callable[[Geometry], _Method | None], site: Site, node: fx.Node) -> Any:
    a, backward = arguments(node), node.target is aten.convolution_backward.default
    x, weight, transposed = a["input"], a["weight"], a["transposed"]
    dy = a["grad_output"] if backward else node
    tensors = [value(each) for each in (x, weight, dy)]
    if tensors[0].dim() != 4 or not are_float32(x, weight) or not all(map(Tensor.numel, tensors)):
        return None
    # A transposed convolution is the input's gradient of a plain one.
    g = Geometry.of(a, value(dy if transposed else x).shape)
    if g.output != list(value(x if transposed else dy).shape) or (method := choose(g)) is None:
        return None
    forward, back = method.forward, method.input_gradient
    forward, back = (back, forward) if transposed else (forward, back)
    saving = (1 - method.share) * g.multiplications * MULTIPLICATION - CALL
    if not backward:
        function = lambda *operands: with_strides_of(node, forward(*operands))  # noqa: E731
        return Match([x, weight, a["bias"]], [node], function, saving)
    wanted = results(node)

    def gradients(dy: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
        dy = channels_last(dy)
        functions = (
            lambda: back(dy, weight, None),
            lambda: method.weight_gradient(*((dy, x) if transposed else (x, dy))),
            lambda: dy.sum((0, 2, 3)),
        )
        return [with_strides_of(result, functions[index]()) for index, result in wanted.items()]

    return Match([dy, x, weight], list(wanted.values()), gradients, saving * len(wanted))


def _row(name: str, choose: Any, error: float, library: Library) -> Row:
    find = at(aten.convolution.default, aten.convolution_backward.default)(partial(_match, choose))
    return Row(name, Stage.ROUTINE, find, error, [library])


ROWS = [
    _row("convolution", _by_windows, 3e-6, _WINDOWS),
    _row("Winograd convolution", _by_winograd, 1e-5, _WINOGRAD),
    _row("pointwise convolution", _by_products, 3e-6, products.LIBRARY),
]
