"""Lowers the assignments and views that PyTorch cannot vectorise, or differentiate statically."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import call, value
from tremula.transforms.lanes import Laned, Lanes, Value, laned_in, unwrap

aten = torch.ops.aten


def lone_mask(indices: list[Any]) -> int | None:
    """The axis at which a mask starts, if it is the only subscript."""
    used = [axis for axis, index in enumerate(indices) if index is not None]
    return used[0] if len(used) == 1 and unwrap(indices[used[0]]).dtype == torch.bool else None


def masked_rows(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    """``values`` with the axes of ``x[..., mask]``."""
    rank = x.dim() - mask.dim() + 1
    shape = (*[1] * (rank - values.dim()), *values.shape)
    return values.reshape(shape[-rank:])


def _masked_assignment(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value | None:
    """``x[mask] = values``, without listing the mask's elements."""
    axis = lone_mask(a["indices"])
    if axis is None:
        return None

    def assign(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
        values = masked_rows(x, mask, values).to(x.dtype)
        count = values.shape[axis]
        if count == 0:
            return x.clone()
        if count == 1:
            values = values.unflatten(axis, [1] * mask.dim())
        else:
            rows = (mask.flatten().cumsum(0) - 1).clamp(0, count - 1)
            values = values.index_select(axis, rows).unflatten(axis, mask.shape)
        mask = mask.reshape(*mask.shape, *[1] * (x.dim() - axis - mask.dim()))
        return torch.where(mask, x + values if a["accumulate"] else values, x)

    return lanes.map(assign, a["self"], a["indices"][axis], a["values"])


def _index_fill(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value:
    """PyTorch's gradient for a tensor as the value lists the distinct indices."""

    def fill(x: Tensor, index: Tensor, number: Tensor) -> Tensor:
        chosen = torch.zeros_like(x, dtype=torch.bool).index_fill(a["dim"], index, True)
        return torch.where(chosen, number.to(x.dtype), x)

    return lanes.map(fill, a["self"], a["index"], a["value"])


def _index_select(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value | None:
    """PyTorch's rule gives each lane a gradient as large as the table that they share."""
    table, index = a["self"], a["index"]
    if isinstance(table, Laned) or not isinstance(index, Laned) or not table.dim():
        return None
    axis, flat = a["dim"] % table.dim(), index.tensor.flatten()
    chosen = table.index_select(axis, flat).unflatten(axis, (lanes.count, len(flat) // lanes.count))
    return Laned(chosen.movedim(axis, 0))


def _embedding(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value | None:
    """``scale_grad_by_freq`` counts the indices of each micro-batch alone."""
    table, indices, *settings = a.values()
    if not (a["scale_grad_by_freq"] and laned_in((table, indices))):
        return None
    tables = table.tensor if isinstance(table, Laned) else [table] * lanes.count
    pairs = zip(tables, lanes.spread(indices), strict=True)
    return Laned(torch.stack([call(node, (*pair, *settings), {}) for pair in pairs]))


def _part_assignment(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value | None:
    """``x[i] = y`` and ``x[i:j] = y``. PyTorch's rule gives the first a wrong gradient."""
    whole, part, axis, *position = a.values()
    if not laned_in((whole, part)):
        return None
    operands = map(lanes.spread, (whole, part))
    return Laned(call(node, (*operands, axis + (axis >= 0), *position), {}))


def _strided_positions(node: fx.Node, a: dict[str, Any]) -> Tensor:
    """Which elements of the flattened operand a strided view shows.

    The strides refer to the layout at capture, which may have changed since.
    """
    old, device = value(node.all_input_nodes[0]), unwrap(a["self"]).device
    memory = torch.arange(old.untyped_storage().nbytes() // old.itemsize, device=device)
    held = memory.as_strided(old.shape, old.stride(), old.storage_offset()).flatten()
    element = torch.zeros_like(memory).scatter(0, held, torch.arange(old.numel(), device=device))
    offset = old.storage_offset() if a["storage_offset"] is None else a["storage_offset"]
    return element.as_strided(a["size"], a["stride"], offset)


def _as_strided(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value:
    positions = _strided_positions(node, a)
    return lanes.map(lambda x: x.flatten()[positions], a["self"])


def _strided_assignment(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value:
    positions = _strided_positions(node, a).flatten()

    def assign(x: Tensor, part: Tensor) -> Tensor:
        return x.flatten().scatter(0, positions, part.flatten()).reshape(x.shape)

    return lanes.map(assign, a["self"], a["src"])


RULES: dict[Any, Callable[[Lanes, fx.Node, dict[str, Any]], Value | None]] = {
    aten.index_put.default: _masked_assignment,
    aten.index_fill.int_Tensor: _index_fill,
    aten.embedding.default: _embedding,
    aten.index_select.default: _index_select,
    aten.select_scatter.default: _part_assignment,
    aten.slice_scatter.default: _part_assignment,
    aten.as_strided.default: _as_strided,
    aten.as_strided_scatter.default: _strided_assignment,
}
