"""Operators whose positions are tensors. A position out of range is an error at run time."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from popart._internal.rows import borrowed
from popxl.ops.utils import add_op, choice, emit, results_of
from popxl.tensor import Constant, Tensor, Variable

_REDUCTIONS = {name: name for name in ("sum", "min", "max", "none")}


def _planned(proportion: float | None, *args: Any, **kwargs: Any) -> Tensor:
    op = add_op(*args, **kwargs)
    op.setAvailableMemoryProportion(proportion)
    return results_of(op)[0]


def _gather(
    kind: str, t: Tensor, indices: Tensor, axis: int, groups: int, share: float | None, zero: bool
) -> Tensor:
    grouped = borrowed("GroupedGather", 1, axis=axis, group_size=groups)

    def lookup(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        if groups > 1:
            return grouped(x, positions)
        if x.dim() == 2 and axis in (0, -2):
            return F.embedding(positions, x)
        own, rows = axis % x.dim(), x.index_select(axis, positions.flatten())
        return rows.reshape((*x.shape[:own], *positions.shape, *x.shape[own + 1 :]))

    def function(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        if positions.is_floating_point():
            raise ValueError("the indices must be integers")
        if not zero:
            return lookup(x, positions.long())
        inside, own = (positions >= 0) & (positions < x.shape[axis]), axis % x.dim()
        rows = lookup(x, torch.where(inside, positions, 0).long())
        lead = [groups, *[1] * (own - 1)] if groups > 1 else []
        shape = (*lead, *inside.shape[groups > 1 :], *[1] * (x.dim() - own - 1))
        return rows.masked_fill(~inside.reshape(shape), 0)

    return _planned(share, kind, function, {"t": t, "indices": indices}, moves=True)


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """Like ``numpy.take``. With ``zero_OOR``, an index out of range gives zeros."""
    return _gather("Gather", t, indices, axis, 1, available_memory_proportion, zero_OOR)


def tied_gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """``gather``, from a table that a product also uses."""
    return _gather("TiedGather", t, indices, axis, 1, available_memory_proportion, zero_OOR)


def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """One ``gather`` for each of ``group_size`` groups, along the first axis of both inputs."""
    return _gather("Gather", t, indices, axis, group_size, available_memory_proportion, zero_OOR)


def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Like ``torch.scatter``."""

    def function(x: torch.Tensor, positions: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return x.scatter(axis, positions.long(), new.to(x.dtype))

    inputs = {"t": t, "indices": indices, "values": values}
    return _planned(available_memory_proportion, "Scatter", function, inputs)


def grouped_scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: str,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    group_size: int = 1,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    inputs = {"data": data, "indices": indices}
    if initial_values is not None:
        inputs["initial_values"], axis_size = initial_values, initial_values.shape[axis]
    elif axis_size is None:
        raise ValueError("One of initial_values and axis_size must be specified")
    function = borrowed(
        "ScatterReduce",
        1,
        axis=axis,
        axis_size=axis_size,
        group_size=group_size,
        enable_index_broadcast=enable_index_broadcast,
        reduction=choice("reduction", reduction, _REDUCTIONS),
    )
    return _planned(available_memory_proportion, "ScatterReduce", function, inputs)


def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: str,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Combine the elements of ``data`` that have the same index: by sum, min or max, or none."""
    rest = axis, axis_size, 1, enable_index_broadcast, available_memory_proportion
    return grouped_scatter_reduce(data, indices, reduction, initial_values, *rest)


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    """``sizes`` elements along ``axes``, from ``index`` on. Gradients add up even with overlap."""
    function = borrowed("DynamicSlice", 1, axes=[*axes], sizes=[*sizes])
    return emit("DynamicSlice", function, {"t": t, "index": index}, moves=True)


def _update(in_place: bool, axes: Sequence[int], sizes: Sequence[int], **inputs: Tensor) -> Tensor:
    function = borrowed("DynamicUpdate", 1, axes=[*axes], sizes=[*sizes])
    return emit("DynamicUpdate" + "Inplace" * in_place, function, inputs, in_place=in_place)


def dynamic_update(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    """A copy of ``t`` with ``t_update`` where ``dynamic_slice`` would read."""
    return _update(False, axes, sizes, t=t, index=index, t_update=t_update)


def dynamic_update_(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    return _update(True, axes, sizes, t=t, index=index, t_update=t_update)


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """``values[1]`` at each index along a new ``axis``, and ``values[0]`` elsewhere."""
    if not isinstance(num_classes, Constant | Variable):
        raise ValueError("num_classes decides a shape, so it must be a constant.")
    encode = borrowed("OneHot", 9, axis=axis)

    def function(x: torch.Tensor, _: torch.Tensor, pair: torch.Tensor) -> torch.Tensor:
        return encode(x, num_classes._pb_tensor.data.item(), pair)

    inputs = {"t": t, "num_classes": num_classes, "values": values}
    return emit("Onehot", function, inputs, values.dtype)
