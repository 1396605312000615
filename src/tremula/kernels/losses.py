"""Finds cross-entropy in a forward graph, and the output layer that feeds it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels import cross_entropy, products, zero_rows
from tremula.kernels.cross_entropy import CrossEntropy, output_losses
from tremula.kernels.cuda import output_layer as cuda
from tremula.kernels.rows import BYTE, CALL, Match, Row, Site, Stage, are_float32, arguments, at

aten = torch.ops.aten
_NONE, _MEAN = 0, 1
_LOSSES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
_RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.clone.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
_GPU_TYPES = (torch.float32, torch.bfloat16, torch.half)
_LEAST_GPU_CLASSES = 4096
"""With fewer, Inductor keeps a row of logits in registers, which is better still."""

Move = Callable[[Tensor], Tensor]
"""Does to any ``[lanes, rows, width]`` what an operator does to the rows of the logits."""


@dataclass(frozen=True)
class _Scores:
    """A node, and which of its axes holds the classes. The others number its rows."""

    node: fx.Node
    axis: int

    @property
    def rows(self) -> list[int]:
        return [size for axis, size in enumerate(value(self.node).shape) if axis != self.axis]

    def move(self, function: Callable[..., Tensor], *args: Any) -> Move:
        """``function`` sees an axis of lanes, the rows' own axes, and the width."""
        return lambda x: function(x.unflatten(1, self.rows), *args).flatten(1, -2)

    def place(self, axis: int) -> int:
        """Where ``move`` puts an axis."""
        return 1 + axis - (axis > self.axis)


def _order_of(node: fx.Node) -> list[int] | None:
    """The permutation of axes that a node makes."""
    rank = value(node).dim()
    if node.target is aten.permute.default:
        return [axis % rank for axis in arguments(node)["dims"]]
    if node.target not in (aten.transpose.int, aten.t.default):
        return None
    first, second = (axis % rank for axis in node.args[1:] or (0, -1))
    return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]


def _step_back(scores: _Scores) -> tuple[_Scores, list[Move]] | None:
    """Undoes an operator that only picks, rearranges or widens whole rows."""
    node, axis = scores.node, scores.axis
    if not node.all_input_nodes or not isinstance(value(source := node.all_input_nodes[0]), Tensor):
        return None
    old, new = value(source).shape, value(node).shape
    if node.target in _RESHAPES:
        for candidate, size in enumerate(old):
            if size == new[axis] and math.prod(old[:candidate]) == math.prod(new[:axis]):
                return _Scores(source, candidate), []
    elif node.target is aten._to_copy.default and are_float32(node):
        return _Scores(source, axis), []
    elif len(old) < 2:
        return None
    elif node.target is aten.slice.Tensor:
        a, before = arguments(node), _Scores(source, axis)
        if (along := a["dim"] % len(old)) != axis:
            bounds = a["start"], a["end"], a["step"]
            return before, [before.move(aten.slice, before.place(along), *bounds)]
    elif order := _order_of(node):
        before = _Scores(source, order[axis])
        places = [before.place(each) for each in order if each != before.axis]
        return before, [before.move(torch.permute, [0, *places, -1])]
    return None


def _origin(site: Site, scores: _Scores, moves: Sequence[Move]) -> tuple[_Scores, list[Move]]:
    """The earliest form of the scores that needs none of the later ones, and the moves from it."""
    while site.only_user(scores.node) and (step := _step_back(scores)):
        scores, moves = step[0], [*step[1], *moves]
    return scores, list(moves)


@dataclass(frozen=True)
class _Loss:
    """A ``log_softmax`` and the ``nll_loss`` that reads it."""

    logits: _Scores
    moves: Sequence[Move]
    labels: fx.Node
    class_weights: fx.Node | None
    ignored: int
    reduction: int
    result: fx.Node

    @classmethod
    def at(cls, site: Site, node: fx.Node, on_gpu: bool = False) -> "_Loss | None":
        a, result = arguments(node), site.only_user(node)
        scores = value(a["self"])
        if result is None or result.args[1] != 0 or scores.dim() < 2 or not scores.numel():
            return None
        if value(a["target"]).dtype != torch.int64 or a["weight"] in site.differentiated:
            return None
        found, moves = _origin(site, _Scores(a["self"], 1), [])
        if found.node.target is not aten._log_softmax.default or not site.only_user(found.node):
            return None
        logits, axis, _ = arguments(found.node).values()
        types = _GPU_TYPES if on_gpu else (torch.float32,)
        if axis % value(logits).dim() != found.axis or value(logits).dtype not in types:
            return None
        rest = a["target"], a["weight"], a["ignore_index"], a["reduction"], result
        return cls(_Scores(logits, found.axis), moves, *rest)

    @property
    def saving(self) -> float:
        """In each lane. PyTorch passes over the logits eight times, and the kernel three."""
        return 5 * 4 * value(self.logits.node).numel() * BYTE

    def reduce(self, losses: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        losses, shape, labels = losses.view(len(labels), -1), labels.shape, labels.flatten()
        live = (labels != self.ignored).view_as(losses)
        weights = live.float()
        if class_weights is not None:
            weights = class_weights.gather(1, labels.view_as(live) * live).where(live, 0)
            losses = losses * weights
        if self.reduction == _NONE:
            return losses.view(shape)
        if self.reduction != _MEAN:
            return losses.sum(1)
        # The mean of no rows is NaN, but its gradient is zero.
        return (losses.sum(1) / weights.sum(1).where(live.any(1), 1)).where(live.any(1), math.nan)


def _moved(x: Tensor, moves: Sequence[Move]) -> Tensor:
    for move in moves:
        x = move(x)
    return x.flatten(0, 1)


def _alone(loss: _Loss, logits: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
    rows = logits.movedim(1 + loss.logits.axis, -1)
    rows = _moved(rows.reshape(len(rows), -1, rows.shape[-1]), loss.moves)
    losses = CrossEntropy.apply(rows, labels.flatten(), loss.ignored)
    return loss.reduce(losses, labels, class_weights)


@at(*_LOSSES)
def _cross_entropy(site: Site, node: fx.Node) -> Match | None:
    loss = _Loss.at(site, node)
    # PyTorch vectorises over the pixels of an image, which is quicker than moving the classes.
    if loss is None or value(loss.logits.node).stride(loss.logits.axis) != 1:
        return None
    inputs = [loss.logits.node, loss.labels, loss.class_weights]
    saving = site.lanes * loss.saving - 4 * CALL
    return Match(inputs, [loss.result], partial(_alone, loss), saving)


def _with_layer(
    loss: _Loss,
    moves: Sequence[Move],
    on_gpu: bool,
    x: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    summed = loss.reduction != _NONE and len(x) == 1 and class_weights is None
    bias = None if bias is None else bias.flatten()
    operands = (_moved(x, moves), weight, bias, labels.flatten(), loss.ignored)
    losses = cuda.output_losses(*operands) if on_gpu else output_losses(*operands, summed)
    return loss.reduce(losses, labels, class_weights).to(value(loss.result).dtype)


def _is_bias(node: Any, scores: _Scores) -> bool:
    x = value(scores.node)
    if not isinstance(node, fx.Node) or scores.axis != x.dim() - 1:
        return False
    bias = value(node)
    return bias.dtype == x.dtype and bias.shape[-1:] == x.shape[-1:] == (bias.numel(),)


def _output_layer(site: Site, node: fx.Node, on_gpu: bool = False) -> Match | None:
    if (loss := _Loss.at(site, node, on_gpu)) is None:
        return None
    scores, moves = _origin(site, loss.logits, loss.moves)
    layer, biases = scores.node, []
    if layer.target is aten.add.Tensor and not layer.kwargs and _is_bias(layer.args[1], scores):
        unbiased, *biases = cast(list[fx.Node], layer.args)
        if not isinstance(unbiased, fx.Node) or value(unbiased).shape != value(layer).shape:
            return None
        scores, moves = _origin(site, _Scores(unbiased, scores.axis), moves)
        layer = scores.node
    if layer.target not in (aten.mm.default, aten.addmm.default) or layer.kwargs:
        return None
    *addend, x, weight = cast(list[fx.Node], layer.args)
    biases += addend
    bias = biases[0] if biases else None
    if scores.axis != 1 or len(biases) > 1 or not site.only_user(layer) or not value(x).numel():
        return None
    if bias is not None and not _is_bias(bias, scores):
        return None
    if value(layer).dtype not in (_GPU_TYPES if on_gpu else (torch.float32, torch.bfloat16)):
        return None
    if on_gpu and (layer not in site.differentiated or value(layer).shape[1] < _LEAST_GPU_CLASSES):
        return None
    # Ignored rows are not known yet. Gathering the others takes four passes over the input.
    saving = loss.saving + 4 * (2 * value(layer).numel() - 4 * value(x).numel()) * BYTE
    function = partial(_with_layer, loss, moves, on_gpu)
    inputs = [x, loss.labels, loss.class_weights]
    return Match(inputs, [loss.result], function, site.lanes * saving - 12 * CALL, [weight, bias])


_LIBRARIES = [cross_entropy.LIBRARY, products.LIBRARY, zero_rows.LIBRARY]
ROWS = [
    Row("cross-entropy", Stage.FORWARD, _cross_entropy, 2e-6, _LIBRARIES[:1]),
    Row(
        "output layer with cross-entropy",
        Stage.FORWARD,
        at(*_LOSSES)(_output_layer),
        5e-6,
        _LIBRARIES,
    ),
    Row(
        cuda.NAME,
        Stage.FORWARD,
        at(*_LOSSES)(partial(_output_layer, on_gpu=True)),
        5e-6,
        device="cuda",
    ),
]
