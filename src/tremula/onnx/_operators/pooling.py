"""Pools. PyTorch's own padding is used where it means the same as ONNX's."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._limits import check_size
from tremula.onnx._node import Node
from tremula.onnx._operators.common import along, as_type
from tremula.onnx._operators.shapes import pad_constant
from tremula.onnx._operators.windows import Windows, per_axis, windows
from tremula.onnx._table import row

_MAXIMA: dict[int, Any] = {3: F.max_pool1d, 4: F.max_pool2d, 5: F.max_pool3d}
_AVERAGES: dict[int, Any] = {3: F.avg_pool1d, 4: F.avg_pool2d, 5: F.avg_pool3d}


def _geometry(node: Node, x: Tensor) -> Windows:
    return windows(node, x.shape[2:], per_axis(node, "kernel_shape", x.dim() - 2, 1))


def _is_native(geometry: Windows, x: Tensor) -> bool:
    """Whether PyTorch has the kernel, and accepts the padding."""
    limits = zip(geometry.begins, geometry.kernel, x.shape[2:], strict=True)
    fits = all(0 <= pad <= kernel // 2 and kernel <= size for pad, kernel, size in limits)
    return x.dim() in _MAXIMA and geometry.begins == geometry.ends and fits


@row("MaxPool")
def max_pool(node: Node, x: Tensor) -> Any:
    geometry = _geometry(node, x)
    data = x if x.is_floating_point() else x.float()
    settings = geometry.kernel, geometry.strides
    if node.outputs < 2 and _is_native(geometry, x):
        ceil = bool(node.get("ceil_mode"))
        result = _MAXIMA[x.dim()](data, *settings, geometry.begins, geometry.dilations, ceil)
        return as_type(result, x.dtype)
    padded = pad_constant(data, geometry.begins, geometry.full_ends, -torch.inf)
    if node.outputs < 2 and x.dim() in _MAXIMA:
        return as_type(_MAXIMA[x.dim()](padded, *settings, 0, geometry.dilations), x.dtype)
    values, chosen = geometry.unfold(padded).flatten(x.dim()).max(-1)
    numbers = torch.arange(x.numel()).reshape(x.shape)
    if node.get("storage_order"):
        order = [0, 1, *range(x.dim() - 1, 1, -1)]
        numbers = numbers.reshape([x.shape[axis] for axis in order]).permute(order)
    numbers = geometry.unfold(pad_constant(numbers, geometry.begins, geometry.full_ends))
    return as_type(values, x.dtype), numbers.flatten(x.dim()).gather(-1, chosen[..., None])[..., 0]


def _window_means(geometry: Windows, x: Tensor) -> Tensor:
    """With all padding counted."""
    padded = pad_constant(x, geometry.begins, geometry.full_ends)
    if x.dim() in _AVERAGES and max(geometry.dilations) == 1:
        return _AVERAGES[x.dim()](padded, geometry.kernel, geometry.strides)
    return geometry.unfold(padded).flatten(x.dim()).mean(-1)


@row("AveragePool")
def average_pool(node: Node, x: Tensor) -> Tensor:
    geometry, with_pads = _geometry(node, x), bool(node.get("count_include_pad"))
    if _is_native(geometry, x) and max(geometry.dilations) == 1:
        settings = geometry.kernel, geometry.strides, geometry.begins
        return _AVERAGES[x.dim()](x, *settings, bool(node.get("ceil_mode")), with_pads)
    result = _window_means(geometry, x)
    for axis, size in enumerate(x.shape[2:]):
        begin, end = geometry.begins[axis], geometry.ends[axis]
        starts = np.arange(geometry.counts[axis])[:, None] * geometry.strides[axis] - begin
        taps = starts + np.arange(geometry.kernel[axis]) * geometry.dilations[axis]
        counted = taps < size + end if with_pads else (taps >= 0) & (taps < size)
        if not counted.all():
            factors = geometry.kernel[axis] / np.maximum(counted.sum(1), 1)
            result = result * along(torch.tensor(factors, dtype=x.dtype), axis + 2, x.dim())
    return result


@row("LpPool")
def lp_pool(node: Node, x: Tensor) -> Tensor:
    geometry = _geometry(node, x)
    patches = geometry.unfold(pad_constant(x, geometry.begins, geometry.full_ends))
    return torch.linalg.vector_norm(patches.flatten(x.dim()), node["p"], -1)


@row("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: Node, x: Tensor) -> Tensor:
    data = x if x.dim() > 2 else x.unsqueeze(2)
    axes = list(range(2, data.dim()))
    if node.op_type == "GlobalAveragePool":
        return data.mean(axes, keepdim=x.dim() > 2)
    if node.op_type == "GlobalMaxPool":
        return data.amax(axes, keepdim=x.dim() > 2)
    return torch.linalg.vector_norm(data, node["p"], axes, keepdim=x.dim() > 2)


@row("MaxUnpool", static=("shape",))
def max_unpool(node: Node, x: Tensor, indices: Tensor, shape: Any) -> Tensor:
    rank = x.dim() - 2
    kernel, strides = per_axis(node, "kernel_shape", rank, 1), per_axis(node, "strides", rank, 1)
    pads = per_axis(node, "pads", 2 * rank, 0)
    shape = shape or [*x.shape[:2]] + [
        (size - 1) * strides[axis] + kernel[axis] - pads[axis] - pads[axis + rank]
        for axis, size in enumerate(x.shape[2:])
    ]
    check_size(shape)
    positions = node.guarded(indices.long(), 0).reshape(-1)
    return x.new_zeros(math.prod(shape)).scatter(0, positions, x.reshape(-1)).reshape(shape)
