"""Constants, and operators that rearrange a tensor by amounts known at import time."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._limits import check_size
from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value, constant_of
from tremula.onnx._operators.common import axes_of, axis_of, listed, restored, scalar, signed
from tremula.onnx._table import macro, row
from tremula.onnx._types import torch_dtype


@macro("Constant")
def constant(lowering: Lowering, node: Node) -> Value:
    for name, value in node.attributes.items():
        if name in ("value", "sparse_value"):
            return constant_of(value)
        if name.startswith(("value_int", "value_float")):
            return lowering.constant(value, torch.int64 if "int" in name else torch.float32)
    raise ValueError("it has no numeric value; strings are not supported")


@macro("ConstantOfShape")
def constant_of_shape(lowering: Lowering, node: Node, shape: Value) -> Value:
    sizes = listed(lowering.static(node, shape, "shape"))
    check_size(sizes)
    fill = constant_of(node["value"]) if "value" in node.attributes else Value(torch.zeros(()))
    return Value(fill.tensor.reshape(()).expand(sizes), fill.narrow)


@macro("EyeLike")
def eye_like(lowering: Lowering, node: Node, x: Value) -> Value:
    rows, columns = x.shape
    diagonal = torch.arange(rows)[:, None] + node["k"] == torch.arange(columns)
    return Value(diagonal.to(torch_dtype(node.get("dtype", x.element_type))))


@macro("Range")
def number_range(lowering: Lowering, node: Node, *bounds: Value) -> Value:
    start, limit, delta = (scalar(lowering.static(node, value, "length")) for value in bounds)
    floating = bounds[0].dtype.is_floating_point
    count = max(math.ceil((limit - start) / delta) if floating else -((start - limit) // delta), 0)
    check_size([count])
    steps = torch.arange(count, dtype=torch.float64 if floating else torch.int64)
    return Value((start + steps * delta).to(bounds[0].dtype), bounds[0].narrow)


@macro("Shape")
def shape_of(lowering: Lowering, node: Node, x: Value) -> Value:
    return lowering.constant(x.shape[node.get("start", 0) : node.get("end")], torch.int64)


@macro("Size")
def size_of(lowering: Lowering, node: Node, x: Value) -> Value:
    return lowering.constant(math.prod(x.shape), torch.int64)


@macro("Identity")
def identity(lowering: Lowering, node: Node, x: Any) -> tuple[Any]:
    return (lowering.emit(lambda _, data: data, node, x) if isinstance(x, Value) else x,)


@row("Reshape", static=("shape",))
def reshape(node: Node, x: Tensor, shape: Any) -> Tensor:
    copies = not node.get("allowzero")
    sizes = enumerate(listed(shape))
    return x.reshape([x.shape[axis] if size == 0 and copies else size for axis, size in sizes])


@row("Flatten")
def flatten(node: Node, x: Tensor) -> Tensor:
    axis = x.dim() if node["axis"] == x.dim() else axis_of(node["axis"], x.dim())
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@row("Squeeze", static=("axes",))
def squeeze(node: Node, x: Tensor, axes: Any) -> Tensor:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = axes_of(listed(axes), x.dim()) or ones
    if not set(dropped) <= set(ones):
        raise ValueError(f"the axes {axes} do not all have size 1")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@row("Unsqueeze", static=("axes",))
def unsqueeze(node: Node, x: Tensor, axes: Any) -> Tensor:
    for axis in sorted(axes_of(listed(axes), x.dim() + len(listed(axes)))):
        x = x.unsqueeze(axis)
    return x


@row("Transpose")
def transpose(node: Node, x: Tensor) -> Tensor:
    return x.permute(node.get("perm") or list(range(x.dim()))[::-1])


@row("Expand", static=("shape",))
def expand(node: Node, x: Tensor, shape: Any) -> Tensor:
    sizes = np.broadcast_shapes(tuple(x.shape), tuple(listed(shape)))
    check_size(sizes)
    return x.expand(sizes)


@row("Tile", static=("repeats",))
def tile(node: Node, x: Tensor, repeats: Any) -> Tensor:
    check_size([size * count for size, count in zip(x.shape, listed(repeats), strict=True)])
    return x.repeat(listed(repeats))


@row("Concat")
def concat(node: Node, *tensors: Tensor) -> Tensor:
    return torch.cat(tensors, node.get("axis", 1))


@row("Split", static=("split",))
def split_tensor(node: Node, x: Tensor, split: Any) -> Any:
    axis = axis_of(node.get("axis", 0), x.dim())
    if not split:
        count = len(node.proto.output)
        if node.get("num_outputs", count) != count:
            raise ValueError(f"num_outputs is {node['num_outputs']}, but it has {count} outputs")
        length, part = x.shape[axis], -(-x.shape[axis] // count)
        split = [max(min(part, length - index * part), 0) for index in range(count)]
    return x.split(split, axis)


@row("Slice", static=("starts", "ends", "axes", "steps"))
def slice_tensor(node: Node, x: Tensor, starts: Any, ends: Any, axes: Any, steps: Any) -> Tensor:
    starts, ends = listed(starts), listed(ends)
    axes = axes_of(listed(axes) or range(len(starts)), x.dim())
    steps = listed(steps) or [1] * len(axes)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        # ONNX clamps a start before the first element to that element, even going backwards.
        chosen = range(size)[max(start, -size) : end : step]
        if not chosen:
            x = x.narrow(axis, 0, 0)
            continue
        first, last = sorted((chosen[0], chosen[-1]))
        x = x[(slice(None),) * axis + (slice(first, last + 1, min(abs(step), size)),)]
        if step < 0:
            x = restored(signed(x).flip(axis), x)
    return x


def pad_constant(x: Tensor, begins: list[int], ends: list[int], value: float = 0) -> Tensor:
    """Pads, or with negative amounts crops, the last axes."""
    amounts = [amount for pair in zip(begins[::-1], ends[::-1], strict=True) for amount in pair]
    # Growing comes first, because a crop may reach into the other side's padding.
    for part in ([max(size, 0) for size in amounts], [min(size, 0) for size in amounts]):
        x = F.pad(x, part, value=value) if any(part) else x
    return x


@row("Pad", static=("pads", "axes"))
def pad(node: Node, x: Tensor, pads: Any, fill: Tensor | None, axes: Any) -> Tensor:
    axes = axes_of(range(x.dim()) if axes is None else axes, x.dim())
    if len(pads) != 2 * len(axes):
        raise ValueError(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    begins, ends = [0] * x.dim(), [0] * x.dim()
    for index, axis in enumerate(axes):
        begins[axis], ends[axis] = pads[index], pads[index + len(axes)]
    check_size([sum(parts) for parts in zip(x.shape, begins, ends, strict=True)])
    mode = node.choice("mode", {name: name for name in ("constant", "reflect", "edge", "wrap")})
    if mode == "constant":
        value = node.get("value", 0) if fill is None else scalar(node.known(2))
        if value is not None or fill is None:
            return pad_constant(x, begins, ends, value)
        inside = pad_constant(torch.ones_like(x, dtype=torch.bool), begins, ends)
        return torch.where(inside, pad_constant(x, begins, ends), fill.reshape(()))
    x = pad_constant(x, [min(size, 0) for size in begins], [min(size, 0) for size in ends])
    for axis in axes:
        amounts = max(begins[axis], 0), max(ends[axis], 0)
        if any(amounts):
            sources = np.pad(np.arange(x.shape[axis]), amounts, mode)
            x = x.index_select(axis, torch.tensor(sources))
    return x


@row("DepthToSpace")
def depth_to_space(node: Node, x: Tensor) -> Tensor:
    block = node["blocksize"]
    if node.choice("mode", {"DCR": True, "CRD": False}, "DCR"):
        x = x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, block)


@row("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor) -> Tensor:
    block = node["blocksize"]
    x = F.pixel_unshuffle(x, block)
    if node.choice("mode", {"DCR": True, "CRD": False}, "DCR"):
        x = x.unflatten(1, (-1, block * block)).transpose(1, 2).flatten(1, 2)
    return x


@row("Trilu")
def triangle(node: Node, x: Tensor, offset: Tensor | None = None) -> Tensor:
    diagonals = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    shift = 0 if offset is None else offset.reshape(())
    kept = diagonals >= shift if node["upper"] else diagonals <= shift
    return torch.where(kept, x, x.new_zeros(()))
