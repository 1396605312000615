"""The operators of ``ai.graphcore`` that make, cut and rearrange tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from popart._dialect.table import macro, refusal, row, standard
from popart._enums import DataType
from popart._tensor_info import ONNX_TYPES
from tremula.onnx import Lowering, Node, Value, torch_dtype
from tremula.onnx.internal import axes_of, check_size, restored, signed
from tremula.ops import dynamic_slice, dynamic_update

Window = Sequence[tuple[int, Tensor, int]]
"""For each axis that is cut: its number, the start and the size."""


@macro("Init")
def initial(lowering: Lowering, node: Node) -> Value:
    """Zeros, also where the SDK leaves the contents undefined."""
    check_size(node["shape"])
    dtype = torch_dtype(ONNX_TYPES[DataType(node["data_type"])])
    return Value(torch.zeros((), dtype=dtype).expand(node["shape"]))


@macro("DepthToSpace", "Reshape", "Slice")
def with_attributes(lowering: Lowering, node: Node, x: Value) -> tuple[Value, ...]:
    """ONNX's own operators, with attributes in place of constant inputs."""
    return standard(lowering, replace(node, version=11), [x])


@row("Reverse")
def reverse(node: Node, x: Tensor) -> Tensor:
    axes = node["dimensions"]
    for axis in axes:
        if axis < 0:
            raise refusal(
                node,
                f"Reverse: invalid dimension '{axis}'. Only positive dimensions are supported.",
            )
        if axis >= x.dim():
            raise refusal(
                node, f"Reverse: invalid dimension '{axis}' for input tensor of rank {x.dim()}."
            )
        if axes.count(axis) > 1:
            raise refusal(node, f"Reverse: Dimension {axis} appears multiple times.")
    return restored(signed(x).flip(axes), x)


@row("Subsample")
def subsample(node: Node, x: Tensor) -> Tensor:
    for axis, stride in enumerate(node["strides"]):
        if stride < 1:
            raise refusal(node, f"Strides invalid. {stride} stride at index {axis}")
    return x[tuple(slice(None, None, stride) for stride in node["strides"])]


def _window(node: Node, x: Tensor, starts: Tensor) -> Window:
    axes, sizes = axes_of(node["axes"], x.dim()), node["sizes"]
    if not 0 < len(axes) == len(sizes) == starts.numel() or starts.is_floating_point():
        raise ValueError(f"it needs a size and an integer start for each of the axes {axes}")
    if not all(0 < size <= x.shape[axis] for axis, size in zip(axes, sizes, strict=True)):
        raise ValueError(f"a slice of sizes {sizes} does not fit along the axes {axes}")
    starts = node.guarded(starts.long(), 0).reshape(-1)
    return list(zip(axes, starts.unbind(), sizes, strict=True))


def _edited(x: Tensor, window: Window, edit: Callable[[Tensor], Tensor]) -> Tensor:
    if not window:
        return edit(x)
    (axis, start, size), *rest = window
    return dynamic_update(x, _edited(dynamic_slice(x, axis, start, size), rest, edit), axis, start)


def _shaped_as(part: Tensor, shape: Sequence[int]) -> Tensor:
    """A slice may leave out the leading axis, if that has size 1."""
    shapes = list(part.shape), list(shape)
    if shapes[0] != shapes[1] and [1, *min(shapes, key=len)] != max(shapes, key=len):
        raise ValueError(f"the slices of shapes {shapes[0]} and {shapes[1]} do not match")
    return part.reshape(shape)


@row("DynamicSlice")
def read_window(node: Node, x: Tensor, starts: Tensor, like: Tensor | None = None) -> Tensor:
    part = signed(x)
    for axis, start, size in _window(node, x, starts):
        part = dynamic_slice(part, axis, start, size)
    return restored(part if like is None else _shaped_as(part, like.shape), x)


@row("DynamicAdd", "DynamicUpdate", "DynamicZero")
def write_window(node: Node, x: Tensor, starts: Tensor, values: Any = None) -> Tensor:
    def edit(part: Tensor) -> Tensor:
        if node.op_type == "DynamicZero":
            return torch.zeros_like(part)
        new = _shaped_as(signed(values), part.shape)
        return part + new if node.op_type == "DynamicAdd" else new

    return restored(_edited(signed(x), _window(node, x, starts), edit), x)


def copy_runs(
    source: Tensor, target: Tensor, lengths: Tensor, starts: Tensor, target_starts: Tensor
) -> Tensor:
    """``target``, with runs of ``source``'s rows written over it. Of two runs, the later wins."""
    if not lengths.shape == starts.shape == target_starts.shape or lengths.dim() != 1:
        raise ValueError("the lengths and offsets must be vectors of one size")
    if source.shape[1:] != target.shape[1:]:
        raise ValueError("the source and the destination must differ only in their first size")
    within = torch.arange(len(target))[:, None] - target_starts.long()
    covers = (within >= 0) & (within < lengths.long())
    run = (covers * torch.arange(len(lengths))).amax(1, keepdim=True)
    written = covers.any(1)
    rows = torch.where(written, (within + starts.long()).gather(1, run)[:, 0], 0)
    mask = written.reshape(-1, *[1] * (target.dim() - 1))
    return restored(torch.where(mask, signed(source).index_select(0, rows), signed(target)), target)


@row("SequenceSlice")
def sequence_slice(
    node: Node, source: Tensor, target: Tensor, lengths: Tensor, *starts: Tensor
) -> Tensor:
    target = torch.zeros_like(target) if node.get("zeroUnused") else target
    return copy_runs(source, target, node.guarded(lengths.long(), 0), *starts)
