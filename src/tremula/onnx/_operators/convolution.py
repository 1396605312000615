"""Convolutions."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._limits import check_size
from tremula.onnx._node import Node
from tremula.onnx._operators.common import along
from tremula.onnx._operators.shapes import pad_constant
from tremula.onnx._operators.windows import AUTO_PADS, per_axis, windows
from tremula.onnx._table import row

_FORWARD = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


def _for_rank(
    functions: tuple[Any, ...], node: Node, x: Tensor, weight: Tensor
) -> Callable[..., Tensor]:
    if not 3 <= x.dim() <= 5 or weight.dim() != x.dim():
        raise ValueError("the input and weights must both have 3, 4 or 5 dimensions")
    if list(node.get("kernel_shape") or weight.shape[2:]) != list(weight.shape[2:]):
        raise ValueError(f"kernel_shape {node['kernel_shape']} is not the weights' shape")
    return functions[x.dim() - 3]


@row("Conv")
def convolution(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    function = _for_rank(_FORWARD, node, x, weight)
    if x.shape[1] != weight.shape[1] * node["group"]:
        raise ValueError(f"the weights are for {weight.shape[1] * node['group']} input channels")
    geometry = windows(node, x.shape[2:], weight.shape[2:])
    padding = geometry.begins
    if geometry.begins != geometry.ends or min(padding) < 0:
        x, padding = pad_constant(x, geometry.begins, geometry.ends), [0] * len(padding)
    return function(x, weight, bias, geometry.strides, padding, geometry.dilations, node["group"])


@row("ConvTranspose")
def transposed(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    function, rank = _for_rank(_TRANSPOSED, node, x, weight), x.dim() - 2
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    extra, pads = per_axis(node, "output_padding", rank, 0), per_axis(node, "pads", 2 * rank, 0)
    begins, ends = pads[:rank], pads[rank:]
    mode, wanted = node.choice("auto_pad", AUTO_PADS), node.get("output_shape", [])[-rank:]
    if not wanted and mode.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    check_size(wanted)
    for axis, size in enumerate(wanted):
        span = (weight.shape[axis + 2] - 1) * dilations[axis] + 1
        total = (x.shape[axis + 2] - 1) * strides[axis] + span + extra[axis] - size
        begins[axis] = max(total + (mode != "SAME_UPPER"), 0) // 2
        ends[axis] = total - begins[axis]
    if begins == ends and min(begins) >= 0:
        return function(x, weight, bias, strides, begins, extra, node["group"], dilations)
    full = function(x, weight, None, strides, 0, 0, node["group"], dilations)
    after = [added - end for added, end in zip(extra, ends, strict=True)]
    result = pad_constant(full, [-begin for begin in begins], after)
    return result if bias is None else result + along(bias, 1, x.dim())


@row("Col2Im", static=("image", "block"))
def columns_to_image(node: Node, x: Tensor, image: Any, block: Any) -> Tensor:
    check_size(image)
    geometry = windows(node, image, block)
    # Unfolding the pixels' numbers shows where each entry belongs. Padding is number 0.
    numbers = torch.arange(1, math.prod(image) + 1).reshape(1, 1, *image)
    targets = geometry.unfold(pad_constant(numbers, geometry.begins, geometry.ends))
    targets = targets.reshape(math.prod(geometry.counts), math.prod(block)).t().reshape(-1)
    entries = x.reshape(len(x), x.shape[1] // math.prod(block), len(targets))
    pixels = x.new_zeros(*entries.shape[:2], math.prod(image) + 1).index_add(2, targets, entries)
    return pixels[..., 1:].unflatten(2, image)
