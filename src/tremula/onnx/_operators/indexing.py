"""Gathers and scatters, whose indices may be data."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._limits import check_size
from tremula.onnx._node import Node
from tremula.onnx._operators.common import along, axis_of, restored, scalar, signed
from tremula.onnx._table import row

_REDUCTIONS = {
    "none": None,
    "add": "sum",
    "mul": "prod",
    "mean": "mean",
    "max": "amax",
    "min": "amin",
}


def _positions(node: Node, indices: Tensor, size: int) -> Tensor:
    """The node's second input, with negative indices counted from the end."""
    known = node.known(1)
    if known is not None and node.guard is None and indices.numel():
        low, high = np.min(known), np.max(known)
        if low < -size or high >= size:
            raise IndexError(f"index {high if high >= size else low} is outside a size of {size}")
        if low >= 0:
            return indices.long()
    indices = node.guarded(indices.long(), 0)
    return torch.where(indices < 0, indices + size, indices)


@row("Gather")
def gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(node["axis"], x.dim())
    known = node.known(1)
    if isinstance(known, int) and -x.shape[axis] <= known < x.shape[axis]:
        return x.select(axis, known)
    positions = _positions(node, indices, x.shape[axis])
    if axis == 0 and x.dim() == 2 and x.is_floating_point():
        return F.embedding(positions, x)
    picked = restored(signed(x).index_select(axis, positions.reshape(-1)), x)
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@row("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    positions = _positions(node, indices, x.shape[node["axis"]])
    return restored(signed(x).gather(node["axis"], positions), x)


def _flat_positions(node: Node, indices: Tensor, sizes: Any) -> Tensor:
    """Coordinates as offsets. One that is out of range gives an offset that is, too."""
    flat = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    valid = torch.ones_like(flat, dtype=torch.bool)
    for coordinate, size in zip(node.guarded(indices.long(), 0).unbind(-1), sizes, strict=True):
        valid = valid & (coordinate >= -size) & (coordinate < size)
        flat = flat * size + torch.where(coordinate < 0, coordinate + size, coordinate)
    return torch.where(valid, flat, 2**62)


@row("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    batch = node.get("batch_dims", 0)
    end = batch + indices.shape[-1]
    batches, cells = math.prod(x.shape[:batch]), math.prod(x.shape[batch:end])
    flat = _flat_positions(node, indices, x.shape[batch:end])
    starts = torch.arange(batches).reshape([*x.shape[:batch]] + [1] * (flat.dim() - batch)) * cells
    rows = signed(x).reshape(batches * cells, *x.shape[end:])
    picked = rows.index_select(0, (flat + starts).reshape(-1))
    return restored(picked, x).reshape((*flat.shape, *x.shape[end:]))


def _scatter(node: Node, x: Tensor, axis: int, positions: Tensor, updates: Tensor) -> Tensor:
    reduction = node.choice("reduction", _REDUCTIONS, "none")
    if reduction is None:
        return restored(signed(x).scatter(axis, positions, signed(updates)), x)
    if reduction == "sum":
        return restored(signed(x).scatter_add(axis, positions, signed(updates)), x)
    return restored(signed(x).scatter_reduce(axis, positions, signed(updates), reduction), x)


@row("Scatter", "ScatterElements")
def scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = node["axis"]
    return _scatter(node, x, axis, _positions(node, indices, x.shape[axis]), updates)


@row("ScatterND")
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    depth = indices.shape[-1]
    flat = _flat_positions(node, indices, x.shape[:depth]).reshape(-1, 1)
    rows = x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:]))
    updates = updates.reshape(len(flat), rows.shape[1])
    return _scatter(node, rows, 0, flat.expand(updates.shape), updates).reshape(x.shape)


@row("TensorScatter")
def tensor_scatter(
    node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None
) -> Tensor:
    axis = axis_of(node["axis"], cache.dim())
    positions = along(torch.arange(update.shape[axis]), axis, cache.dim())
    if starts is not None:
        positions = positions + along(node.guarded(starts.long(), 0), 0, cache.dim())
    if node.choice("mode", {"linear": False, "circular": True}):
        positions = positions % cache.shape[axis]
    return cache.scatter(axis, positions.expand(update.shape), update)


@row("OneHot", static=("depth",))
def one_hot(node: Node, indices: Tensor, depth: Any, values: Tensor) -> Tensor:
    depth, rank = int(scalar(depth)), indices.dim() + 1
    check_size([*indices.shape, depth])
    axis = axis_of(node["axis"], rank)
    indices = indices.long().unsqueeze(axis)
    if node.version >= 11:
        indices = torch.where(indices < 0, indices + depth, indices)
    return torch.where(indices == along(torch.arange(depth), axis, rank), values[1], values[0])


def reverse_within(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverses the first ``lengths[b]`` steps of each ``x[:, b]``."""
    times = torch.arange(len(x))[:, None]
    sources = torch.where(times < lengths, lengths - 1 - times, times)
    return x.gather(0, sources.reshape(*sources.shape, *[1] * (x.dim() - 2)).expand(x.shape))


@row("ReverseSequence")
def reverse_sequence(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    axes = node["time_axis"], node["batch_axis"]
    lengths = node.guarded(lengths.long(), 0)
    return reverse_within(x.movedim(axes, (0, 1)), lengths).movedim((0, 1), axes)
