"""Lookups in a table. Their gradient is zero outside a few rows, and is kept as those rows."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels.library import SLOT_UPDATES, Library, kernel_operator
from tremula.kernels.rows import BYTE, CALL, Match, Row, Site, Stage, are_float32, arguments, at

aten = torch.ops.aten
LIBRARY = Library("embeddings.cpp")
_MEAN, _MAX = 1, 2
_LOOKUP = 50e-9
"""What PyTorch spends on the gradient of each lookup, beyond what we do."""
_LOOKUPS = "Tensor indices, Tensor source, Tensor origins, Tensor? scales"


def _adjacent_columns(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


@kernel_operator("(Tensor table, Tensor indices, float scale) -> Tensor")
def sum_bags(table: Tensor, indices: Tensor, scale: float) -> Tensor:
    """``scale * table[indices].sum(-2)``, for indices that have been checked."""
    *bags, size = indices.shape
    table, result = _adjacent_columns(table), table.new_empty(*bags, table.shape[1])
    LIBRARY.sum_bags(
        *(math.prod(bags), size, indices.contiguous()),
        *(table, table.stride(0), table.shape[1], scale, result),
    )
    return result


def _passed(
    indices: Tensor, source: Tensor, origins: Tensor, scales: Tensor | None, height: int
) -> tuple[Any, ...]:
    """``Lookups``, as the library takes them."""
    source = _adjacent_columns(source)
    return (
        *(len(indices), indices.contiguous(), origins.contiguous()),
        None if scales is None else scales.contiguous(),
        *(source, source.stride(0), source.shape[1], height),
        indices.new_empty(5 * len(indices) + 1),
    )


@kernel_operator(f"({_LOOKUPS}, int height) -> (Tensor, Tensor)")
def summed_rows(
    indices: Tensor, source: Tensor, origins: Tensor, scales: Tensor | None, height: int
) -> tuple[Tensor, Tensor]:
    """Distinct rows of ``Lookups``' gradient, and their values. All its other rows are zero.

    So that shapes are static, rows that no lookup met make up the number.
    """
    rows = indices.new_empty(min(len(indices), height))
    sums = source.new_empty(len(rows), source.shape[1])
    LIBRARY.summed_rows(*_passed(indices, source, origins, scales, height), len(rows), rows, sums)
    return rows, sums


@kernel_operator(f"(Tensor(a!) table, Tensor factor, {_LOOKUPS}) -> ()")
def add_rows_(table: Tensor, factor: Tensor, *lookups: Any) -> None:
    dense = table.contiguous()
    LIBRARY.add_rows(*_passed(*lookups, len(table)), factor, dense)  # type: ignore[call-arg]
    if dense is not table:
        table.copy_(dense)


@kernel_operator(f"(Tensor table, Tensor factor, {_LOOKUPS}) -> Tensor")
def add_rows(table: Tensor, factor: Tensor, *lookups: Any) -> Tensor:
    """``table + factor * gradient``. Each row's terms are summed before they meet the table."""
    result = table.clone(memory_format=torch.contiguous_format)
    add_rows_(result, factor, *lookups)
    return result


SLOT_UPDATES[add_rows] = add_rows_


@kernel_operator("(Tensor rows, Tensor sums, int height) -> Tensor")
def spread_rows(rows: Tensor, sums: Tensor, height: int) -> Tensor:
    """The dense gradient. It is made only for readers that ``row_updates`` cannot serve."""
    return sums.new_zeros(height, sums.shape[1]).index_copy_(0, rows, sums)


class Lookups(NamedTuple):
    """Lookup ``j`` adds ``scales[j] * source[origins[j]]`` to row ``indices[j]``, if it exists."""

    indices: Tensor
    source: Tensor
    origins: Tensor
    scales: Tensor | None = None


class _Term(NamedTuple):
    operands: Sequence[fx.Node | None]
    """The indices come first."""
    lookups: Callable[..., Lookups]


def _without(padding: int, height: int, indices: Tensor) -> Tensor:
    return indices if padding < 0 else torch.where(indices == padding, height, indices)


def _plain(indices: fx.Node, gradient: fx.Node, height: int, padding: int = -1) -> _Term:
    """The gradient of a sum or a mean of rows repeats itself, and is not written out."""
    scaling: Any = None
    if gradient.target in (aten.div.Scalar, aten.mul.Scalar):
        scaling, gradient = gradient, gradient.all_input_nodes[0]
    repeated = [axis for axis, step in enumerate(value(gradient).stride()[:-1]) if step == 0]

    def lookups(indices: Tensor, source: Tensor) -> Lookups:
        for axis in repeated:
            source = source.narrow(axis, 0, 1)
        source = scaling.target(source, scaling.args[1]) if scaling else source
        origins = torch.arange(source.shape[:-1].numel()).view(source.shape[:-1])
        return Lookups(
            _without(padding, height, indices.long()).flatten(),
            source.reshape(-1, source.shape[-1]),
            origins.expand(indices.shape).flatten(),
        )

    return _Term([indices, gradient], lookups)


def _bags(a: dict[str, Any]) -> _Term:
    def lookups(
        indices: Tensor, source: Tensor, offsets: Tensor, sizes: Tensor, scales: Tensor | None
    ) -> Lookups:
        bags = len(source)
        origins = torch.bucketize(torch.arange(len(indices)), offsets[1:bags].long(), right=True)
        if a["mode"] == _MEAN:
            source = source / sizes[:bags, None].clamp(min=1)
        indices = _without(a["padding_idx"], a["num_weights"], indices.long())
        return Lookups(indices, source, origins, scales)

    names = ("indices", "grad", "offsets", "bag_size", "per_sample_weights")
    return _Term([a[name] for name in names], lookups)


_GRADIENTS = (
    *(aten.embedding_dense_backward.default, aten._embedding_bag_backward.default),
    *(aten.index_add.default, aten.index_put.default),
)


def _term(node: fx.Node) -> _Term | None:
    """If ``node`` is the gradient of lookups."""
    if node.target not in _GRADIENTS or value(node).dim() != 2 or not are_float32(node):
        return None
    a, (height, width) = arguments(node), value(node).shape
    if a.get("scale_grad_by_freq") or not value(node).numel():
        return None
    if node.target is aten._embedding_bag_backward.default:
        return _bags(a) if a["mode"] != _MAX and value(a["grad"]).numel() else None
    if node.target is aten.embedding_dense_backward.default:
        indices, source = a["indices"], a["grad_output"]
    elif a["self"].target not in (aten.new_zeros.default, aten.zeros.default):
        return None
    elif node.target is aten.index_add.default and (a["dim"] % 2, a["alpha"]) == (0, 1):
        indices, source = a["index"], a["source"]
    elif a.get("accumulate") and len(a["indices"]) == 1:
        indices, source = a["indices"][0], a["values"]
    else:
        return None
    integers = value(indices).dtype in (torch.int32, torch.int64) and value(indices).numel()
    if not integers or value(source).shape != (*value(indices).shape, width):
        return None
    return _plain(indices, source, height, a.get("padding_idx", -1))


def _is_sum(node: fx.Node | None) -> bool:
    """Of two tensors of its own form."""
    if node is None or node.target is not aten.add.Tensor or node.kwargs:
        return False
    forms = {(value(x).shape, value(x).dtype) for x in (node, *node.all_input_nodes)}
    return len(node.all_input_nodes) == 2 and len(forms) == 1 and value(node).is_contiguous()


def _addends(site: Site, total: fx.Node) -> Iterator[fx.Node]:
    work = [total]
    while work:
        node = work.pop()
        if _is_sum(node) and (node is total or site.only_user(node)):
            work += reversed(node.all_input_nodes)
        else:
            yield node


def _joined(parts: Sequence[Lookups]) -> Lookups:
    if len(parts) == 1:
        return parts[0]
    origins, start = [], 0
    for part in parts:
        origins.append(part.origins + start)
        start += len(part.source)
    scales = None
    if any(part.scales is not None for part in parts):
        scales = torch.cat(
            [p.source.new_ones(len(p.indices)) if p.scales is None else p.scales for p in parts]
        )
    indices, sources = [part.indices for part in parts], [part.source for part in parts]
    return Lookups(torch.cat(indices), torch.cat(sources), torch.cat(origins), scales)


def _total(terms: Sequence[_Term], height: int, *operands: Any) -> Tensor:
    """The terms' operands come first, and then the dense addends."""
    remaining = iter(operands)
    parts = [term.lookups(*(next(remaining) for _ in term.operands)) for term in terms]
    gradient = spread_rows(*summed_rows(*_joined(parts), height), height)
    dense = list(remaining)
    return functools.reduce(torch.add, [*dense, gradient])


def _gradients(site: Site) -> Iterator[Match]:
    """All lookups in one table share their rows."""
    terms = {node: term for node in site.graph.nodes if (term := _term(node))}
    totals: dict[fx.Node, None] = {}
    for node in terms:
        while (user := site.only_user(node)) and _is_sum(user):
            node = user
        totals[node] = None
    for total in totals:
        addends = list(_addends(site, total))
        sparse = [x for x in addends if x in terms and (x is total or site.only_user(x))]
        own, (height, width) = [terms[x] for x in sparse], value(total).shape
        operands = [x for term in own for x in term.operands]
        count = sum(value(term.operands[0]).numel() for term in own)  # type: ignore[arg-type]
        moved = 4 * width * (2 * len(own) * height - min(count, height))
        yield Match(
            [*operands, *(x for x in addends if x not in sparse)],
            [total],
            functools.partial(_total, own, height),
            moved * BYTE + count * _LOOKUP - 4 * CALL,
        )


@at(aten.sum.dim_IntList, aten.mean.dim)
def _pooled_lookups(site: Site, node: fx.Node) -> Match | None:
    a = arguments(node)
    lookup = a["self"]
    if lookup.target is not aten.embedding.default or not site.only_user(lookup):
        return None
    table, indices = lookup.args[:2]
    if len(a["dim"] or ()) != 1 or not are_float32(node, lookup) or not value(lookup).numel():
        return None
    axis = a["dim"][0] % value(lookup).dim()
    if axis == value(indices).dim():
        return None
    scale = 1 / value(lookup).shape[axis] if node.target is aten.mean.dim else 1.0

    def pooled(table: Tensor, indices: Tensor) -> Tensor:
        return sum_bags(table, indices.long().movedim(axis, -1), scale).view(value(node).shape)

    return Match([table, indices], [node], pooled, 8 * value(lookup).numel() * BYTE - CALL)


ROWS = [
    Row("lookup gradient", Stage.ROUTINE, _gradients, 1e-5, [LIBRARY]),
    Row("pooled lookup", Stage.ROUTINE, _pooled_lookups, 2e-6, [LIBRARY]),
]
