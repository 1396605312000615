"""The operators of ``ai.graphcore`` that gather, scatter and sort."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from popart._dialect.table import refusal, row, spelled
from tremula.onnx import Node
from tremula.onnx.internal import (
    axes_of,
    axis_of,
    check_size,
    from_orderable,
    gather,
    orderable,
    restored,
    signed,
)

_REDUCTIONS = {"sum": "sum", "max": "amax", "min": "amin", "mul": "prod", "none": None}


@row("GroupedGather")
def grouped_gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis, groups = axis_of(node.get("axis", 0), x.dim()), node.get("group_size", 1)
    if groups == 1:
        return gather(replace(node, attributes={"axis": axis}), x, indices)
    if axis == 0 or not x.shape[:1] == indices.shape[:1] == (groups,):
        raise ValueError(f"the first axis of both inputs holds the {groups} groups")
    positions = node.guarded(indices.long(), 0).reshape(groups, 1, -1, 1)
    positions = torch.where(positions < 0, positions + x.shape[axis], positions)
    data = signed(x).reshape(groups, math.prod(x.shape[1:axis]), x.shape[axis], -1)
    picked = data.gather(2, positions.expand(-1, data.shape[1], -1, data.shape[3]))
    return restored(picked, x).reshape(*x.shape[:axis], *indices.shape[1:], *x.shape[axis + 1 :])


def _spread(node: Node, indices: Tensor, data: Tensor, axis: int) -> Tensor:
    """The indices with the data's rank and, if they broadcast, its shape."""
    if indices.dim() > data.dim():
        raise refusal(
            node,
            f"Invalid rank for indices input. It is {indices.dim()}, and must not be above the "
            f"data's, {data.dim()}.",
        )
    grouped, shape = int(node.get("group_size", 1) > 1), list(indices.shape)
    if len(shape) == 1 + grouped:
        shape[grouped:grouped] = [1] * (axis - grouped)
    shape += [1] * (data.dim() - len(shape))
    if not node.get("enable_index_broadcast", 1):
        return indices.reshape(shape)
    if any(size not in (1, full) for size, full in zip(shape, data.shape, strict=True)):
        raise refusal(
            node,
            f"Failed to expand 'indices' shape {spelled(indices.shape)} to match 'src' shape "
            f"{spelled(data.shape)} using reduction axis = {axis}.",
        )
    if shape[axis] != data.shape[axis]:
        raise refusal(
            node,
            "Partial broadcasting of indices is not currently supported. Give an index for each "
            f"of the {data.shape[axis]} positions along axis {axis}.",
        )
    return indices.reshape(shape).expand(data.shape)


@row("ScatterReduce")
def scatter_reduce(
    node: Node, data: Tensor, indices: Tensor, initial: Tensor | None = None
) -> Tensor:
    axis, size, rank = node.get("axis", -1), node["axis_size"], data.dim()
    if not -rank <= axis < rank:
        raise refusal(
            node,
            f"ScatterReduce axis = {axis} is outside the acceptable range [{-rank}, {rank - 1}]",
        )
    if size < 1:
        raise refusal(node, f"ScatterReduce axis_size = {size} is not valid. It must be positive.")
    axis, reduction = axis % rank, node.choice("reduction", _REDUCTIONS, "sum")
    positions = _spread(node, node.guarded(indices.long(), 0), data, axis)
    values = signed(data)[tuple(map(slice, positions.shape))]
    if initial is None:
        shape = [*positions.shape[:axis], size, *positions.shape[axis + 1 :]]
        check_size(shape)
        base = values.new_full(shape, int(reduction == "prod"))
    else:
        base = signed(initial)
        if base.shape[1:] != positions.shape[1:] and axis == 0:
            # PyTorch's CPU kernel for a broadcast index misplaces rows that are not as long.
            positions = positions.contiguous()
    if reduction is None:
        return restored(base.scatter(axis, positions, values), data)
    if reduction == "sum":
        return restored(base.scatter_add(axis, positions, values), data)
    own = initial is not None or reduction == "prod"
    if own:
        return restored(base.scatter_reduce(axis, positions, values, reduction), data)
    # PyTorch would share the gradient of an extreme of zero with the zero that it replaces.
    unused = base.scatter(axis, positions, 1) == 0
    if base.is_floating_point():
        base = torch.full_like(base, -torch.inf if reduction == "amax" else torch.inf)
    result = base.scatter_reduce(axis, positions, values, reduction, include_self=False)
    return restored(torch.where(unused, 0, result), data)


@row("Sort")
def sort(node: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    axis, descending = axis_of(node.get("axis", -1), x.dim()), bool(node.get("descending"))
    values, indices = orderable(x).sort(dim=axis, descending=descending, stable=True)
    return from_orderable(values, x.dtype), indices.int()


@row("ReduceMedian")
def median(node: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    """The lower of two middle values. The index counts through all the reduced axes."""
    axes = sorted(axes_of(node.get("axes", range(x.dim())), x.dim()))
    kept = [axis for axis in range(x.dim()) if axis not in axes]
    rows = orderable(x).permute(kept + axes).reshape(*(x.shape[axis] for axis in kept), -1)
    values, indices = (item[..., (rows.shape[-1] - 1) // 2] for item in rows.sort(stable=True))
    if node.get("keepdims", 1):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        values, indices = values.reshape(shape), indices.reshape(shape)
    return from_orderable(values, x.dtype), indices.int()
