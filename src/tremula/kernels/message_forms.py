"""Finds message passing: a gather, a product and a scatter; and a softmax over neighbours."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tremula.graph import family_of, new_bytes, value
from tremula.kernels import edge_filters
from tremula.kernels.messages import LIBRARY, EdgeSoftmax, Messages
from tremula.kernels.rows import (
    BYTE,
    CALL,
    MULTIPLICATION,
    Match,
    Row,
    Site,
    Stage,
    are_float32,
    arguments,
    at,
)

aten = torch.ops.aten
_ZEROS = (aten.new_zeros.default, aten.zeros.default, aten.zeros_like.default)
_FILLS = {aten.new_zeros.default: 0, aten.new_ones.default: 1}
_SUMS = (aten.scatter_add.default, aten.index_add.default)
_SAME_COLUMN = (aten.expand, aten.view, aten.alias, aten.unsqueeze, aten.slice)
_CHECKING = (
    *(aten.where.self, aten.ge.Scalar, aten.lt.Scalar),
    *(aten.bitwise_and.Tensor, aten.scalar_tensor.default),
)


class _Edges(NamedTuple):
    """Rows on their way between edges and nodes."""

    rows: fx.Node
    ends: fx.Node


def _is_column(index: fx.Node) -> bool:
    """Whether it has one number for each row, however far that is broadcast."""
    x = value(index)
    pairs = zip(x.shape[1:], x.stride()[1:], strict=True)
    return x.dim() > 0 and all(size == 1 or stride == 0 for size, stride in pairs)


def _gathered(node: Any) -> _Edges | None:
    """``rows[index]``, for an index that is never negative."""
    if node.target is aten.index_select.default:
        rows, axis, index = node.args
        if value(index).dim() == 1 and value(rows).dim() and axis % value(rows).dim() == 0:
            return _Edges(rows, index)
    return None


def _scattered(node: Any) -> _Edges | None:
    """Rows that are reduced by index into zeros."""
    a = arguments(node)
    rows, index = a.get("src") or a["source"], a["index"]
    shape, whole = value(rows).shape, node.target is aten.index_add.default
    fits = shape[1:] == value(node).shape[1:] and (whole or value(index).shape == shape)
    plain = _unaliased(a["self"]).target in _ZEROS and a.get("alpha", 1) == 1 and _is_column(index)
    if plain and fits and value(rows).numel() and a["dim"] % len(shape) == 0:
        return _Edges(rows, index) if are_float32(rows, node) and value(node).numel() else None
    return None


def _joined(index: Tensor, nodes: int) -> Tensor:
    """The lanes' graphs as one graph."""
    while index.dim() > 2:
        index = index[..., 0]
    ends = index.long()
    if len(ends) > 1:
        ends = ends + nodes * torch.arange(len(ends), device=ends.device)[:, None]
    return ends.flatten()


def _factors(message: Any) -> tuple[_Edges, fx.Node | None, int] | None:
    """The gathered rows, their weights, and how many weights an edge has."""
    if gathered := _gathered(message):
        return gathered, None, 1
    if message.target is not aten.mul.Tensor or not all(
        isinstance(x, fx.Node) for x in message.args
    ):
        return None
    shape = value(message).shape
    for rows, weights in (message.args, message.args[::-1]):
        own = value(weights).shape
        leading = next((n for n in range(len(own), 0, -1) if own[n - 1] != 1), 1)
        fits = len(own) == len(shape) and own[:leading] == shape[:leading]
        if fits and value(rows).shape == shape and (gathered := _gathered(rows)):
            return (gathered, weights, math.prod(own[1:])) if are_float32(rows, weights) else None
    return None


@at(*_SUMS, *_FILLS)
def _messages(site: Site, node: Any) -> Match | None:
    if node.target in _FILLS:
        return _fill(node)
    scattered = _scattered(node)
    if scattered is None or (factors := _factors(scattered.rows)) is None:
        return None
    (rows, sources), weights, groups = factors
    shape = value(node).shape

    def passed(x: Tensor, weights: Any, sources: Tensor, targets: Tensor) -> Tensor:
        lanes, count = x.shape[:2]
        weights = None if weights is None else weights.reshape(-1, groups)
        ends = _joined(sources, count), _joined(targets, shape[0])
        x = x.reshape(lanes * count, groups, -1)
        return Messages.apply(x, weights, *ends, lanes * shape[0]).view(lanes, *shape)

    return Match([rows, weights, sources, scattered.ends], [node], passed, _saving(site, scattered))


def _saving(site: Site, scattered: _Edges) -> float:
    return 8 * site.lanes * new_bytes(scattered.rows) * BYTE - 4 * CALL


def _linear(site: Site, node: Any) -> tuple[fx.Node, fx.Node, fx.Node | None] | None:
    """The input, matrix and bias of a layer that has one reader."""
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    *bias, x, matrix = node.args
    plain = all(value(b).shape == value(node).shape[1:] for b in bias) and value(matrix).numel()
    return (x, matrix, next(iter(bias), None)) if plain and site.only_user(node) else None


def _unscaled(site: Site, node: Any) -> tuple[fx.Node, fx.Node | None]:
    """Rows, and the number that each is multiplied by."""
    if node.target is aten.mul.Tensor and site.only_user(node) and len(node.all_input_nodes) == 2:
        for rows, scales in (node.args, node.args[::-1]):
            if value(scales).shape == (len(value(node)), 1) != value(node).shape:
                return rows, scales
    return node, None


def _unshifted(site: Site, node: Any) -> tuple[Any, float]:
    sign = {aten.add.Tensor: 1, aten.sub.Tensor: -1}.get(node.target)
    if sign and isinstance(node.args[1], float) and not node.kwargs and site.only_user(node):
        return node.args[0], sign * node.args[1]
    return node, 0.0


@at(*_SUMS)
def _filtered_messages(site: Site, node: Any) -> Match | None:
    """Where the weights come from a two-layer network: a continuous filter."""
    scattered = _scattered(node)
    if scattered is None or (factors := _factors(scattered.rows)) is None or factors[1] is None:
        return None
    (rows, sources), weights, _ = factors
    filters, scales = _unscaled(site, weights)
    if value(filters).shape != value(scattered.rows).shape or not (last := _linear(site, filters)):
        return None
    hidden, shift = _unshifted(site, last[0])
    if hidden.target not in edge_filters.ACTIVATIONS or not site.only_user(hidden):
        return None
    how = arguments(hidden)
    if how.get("beta", 1) != 1 or how.get("threshold", 20) < 20:
        return None
    if not (first := _linear(site, hidden.args[0])) or not are_float32(*first, *last, scales):
        return None
    shape, activation = value(node).shape, edge_filters.ACTIVATIONS.index(hidden.target)

    def passed(
        x: Tensor, features: Tensor, scales: Any, sources: Tensor, targets: Tensor, *layers: Any
    ) -> Tensor:
        lanes, count = x.shape[:2]
        edges = _joined(sources, count), _joined(targets, shape[0]), lanes * shape[0]
        scales = None if scales is None else scales.flatten()
        tensors = features.flatten(0, 1), *layers, scales, x.flatten(0, 1)
        sums = edge_filters.FilteredMessages.apply(*edges, activation, shift, *tensors)
        return sums.view(lanes, *shape)

    # Many passes over memory are spared, but the backward pass computes both layers again.
    spared = 10 * (new_bytes(hidden) + new_bytes(filters)) * BYTE
    products = len(value(filters)) * (value(first[1]).numel() + value(last[1]).numel())
    repeated = products * MULTIPLICATION if node in site.differentiated else 0
    if spared <= repeated:
        return None
    inputs = [rows, first[0], scales, sources, scattered.ends]
    saving = _saving(site, scattered) + site.lanes * (spared - repeated)
    return Match(inputs, [node], passed, saving, shared=[*first[1:], *last[1:]])


def _fill(node: Any) -> Match | None:
    """A mean counts with ``gathered.new_ones()``, which must not keep the gathered rows alive."""
    like, x = node.args[0], value(node)
    if x.dim() != 1 or _factors(like) is None or value(like).dim() < 2:
        return None

    def filled(unused: Tensor) -> Tensor:
        return torch.full((len(unused), *x.shape), _FILLS[node.target], dtype=x.dtype, device="cpu")

    return Match([like], [node], filled, new_bytes(like) * BYTE)


def _column(node: Any) -> Hashable:
    """Equal for indices that hold the same numbers, though each has been checked on its own."""
    if not isinstance(node, fx.Node):
        return node
    if family_of(node) in _SAME_COLUMN:
        source = node.all_input_nodes[0]
        if _is_column(node) and _is_column(source) and len(value(node)) == len(value(source)):
            return _column(source)
    if node.target in _CHECKING:
        return node.target, *map(_column, node.args)
    return node


def _unaliased(node: Any) -> Any:
    while node.target in (aten.alias.default, aten.detach.default):
        node = node.args[0]
    return node


@at(aten.div.Tensor)
def _softmaxes(site: Site, node: Any) -> Match | None:
    powers, totals = node.args
    if not isinstance(totals, fx.Node) or powers.target is not aten.exp.default:
        return None
    difference, below = powers.args[0], _gathered(totals)
    if below is None or difference.target is not aten.sub.Tensor or difference.kwargs:
        return None
    scores, highest = difference.args
    sums, epsilon = below.rows, 0.0
    if sums.target is aten.add.Tensor and isinstance(sums.args[1], float) and not sums.kwargs:
        sums, epsilon = sums.args  # type: ignore[assignment]
    above = _gathered(highest) if isinstance(highest, fx.Node) else None
    if (
        above is None
        or sums.target not in _SUMS
        or above.rows.target is not aten.scatter_reduce.two
    ):
        return None
    how, summed, peaks = arguments(above.rows), _scattered(sums), _scattered(above.rows)
    if not summed or not peaks or (how["reduce"], how["include_self"]) != ("amax", False):
        return None
    indices = [edges.ends for edges in (below, above, summed, peaks)]
    same = summed.rows is powers and _unaliased(peaks.rows) is _unaliased(scores)
    if (
        not same or len({*map(_column, indices)}) > 1 or not 0 <= epsilon < 1e-9
    ):  # Else the peak has a gradient.
        return None
    nodes, shape = len(value(sums)), value(node).shape

    def shares(scores: Tensor, index: Tensor, *_: Tensor) -> Tensor:
        lanes = len(scores)
        flat = scores.reshape(lanes * shape[0], -1)
        return EdgeSoftmax.apply(flat, _joined(index, nodes), lanes * nodes, epsilon).view_as(
            scores
        )

    saving = 60 * site.lanes * new_bytes(node) * BYTE
    return Match([scores, *indices], [node], shares, saving)


@at(aten.sum.dim_IntList)
def _head_scores(site: Site, node: Any) -> Match | None:
    """``(x * vectors).sum(-1)`` for short heads, as one product by a block-diagonal matrix."""
    terms, axes = node.args[:2]
    if terms.target is not aten.mul.Tensor or len(terms.all_input_nodes) != 2:
        return None
    if value(terms).dim() != 3 or list(axes or ()) not in ([-1], [2]) or not site.only_user(terms):
        return None
    _, heads, size = shape = value(terms).shape
    x, vectors = sorted(terms.args, key=lambda each: -value(each).numel())
    fits = value(x).shape == shape and value(vectors).shape in (shape[1:], (1, heads, size))
    if not fits or not 1 < size <= 16 or not 0 < heads <= 16 or not are_float32(x, vectors, node):
        return None

    def scores(x: Tensor, vectors: Tensor) -> Tensor:
        own = torch.eye(heads, dtype=torch.bool, device=x.device)[..., None]
        # Transposed, because then its gradient is a product with long rows.
        matrix = vectors.reshape(heads, size).where(own, 0).view(heads, -1).t()
        return (x.reshape(-1, heads * size) @ matrix).view(len(x), *value(node).shape)

    saving = 4 * site.lanes * new_bytes(terms) * BYTE - 10 * CALL
    return Match([x], [node], scores, saving, shared=[vectors])


ROWS = [
    Row("message passing", Stage.FORWARD, _messages, 1e-5, [LIBRARY]),
    Row("edge filter", Stage.FORWARD, _filtered_messages, 1e-5, [LIBRARY, edge_filters.LIBRARY]),
    Row("head scores", Stage.FORWARD, _head_scores, 1e-5),
    Row("softmax over neighbours", Stage.FORWARD, _softmaxes, 1e-5, [LIBRARY]),
]
