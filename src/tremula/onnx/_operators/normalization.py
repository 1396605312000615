"""Normalisation layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._node import Node
from tremula.onnx._operators.common import as_type, axis_of, widened
from tremula.onnx._table import row


def uses_batch_statistics(node: Node) -> bool:
    return bool(node["training_mode"]) if node.version >= 14 else node.outputs > 1


@row("BatchNormalization")
def batch_norm(node: Node, x: Tensor, *parameters: Tensor) -> Any:
    if not x.numel() and not uses_batch_statistics(node):
        return x
    # With spatial=0, every position of every channel is a feature of its own.
    data = x.reshape(len(x), -1) if x.dim() == 1 or not node.get("spatial", 1) else x
    if any(item.dtype != x.dtype for item in parameters):
        data = widened(data)
    scale, bias, mean, variance = (as_type(item.reshape(-1), data.dtype) for item in parameters)
    mean, variance, epsilon = mean.detach(), variance.detach(), node["epsilon"]
    if not uses_batch_statistics(node):
        result = F.batch_norm(data, mean, variance, scale, bias, False, 0.0, epsilon)
        return as_type(result, x.dtype).reshape(x.shape)
    result = torch.batch_norm(data, scale, bias, None, None, True, 0.0, epsilon, True)
    batch = torch.var_mean(data.detach(), [0, *range(2, data.dim())], correction=0)[::-1]
    running = [
        torch.lerp(new, old, node["momentum"])
        for new, old in zip(batch, (mean, variance), strict=True)
    ]
    like = parameters[2]
    statistics = [as_type(item, like.dtype).reshape(like.shape) for item in (*running, *batch)]
    return as_type(result, x.dtype).reshape(x.shape), *statistics


@row("InstanceNormalization")
def instance_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, node["epsilon"])


@row("GroupNormalization")
def group_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    groups = node["num_groups"]
    if node.version < 21:  # The scale and bias were per group.
        scale, bias = (item.repeat_interleave(x.shape[1] // len(item)) for item in (scale, bias))
    return torch.group_norm(x, groups, scale, bias, node["epsilon"])


# ONNX Runtime's optimiser writes it into files whose opset is too old to have it.
@row("LayerNormalization", attributes={"axis": -1, "epsilon": 1e-5, "stash_type": 1})
def layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Any:
    axis, epsilon = axis_of(node["axis"], x.dim()), node["epsilon"]
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        result = F.layer_norm(x, shape, scale, bias, epsilon)
    else:
        result = F.layer_norm(x, shape, eps=epsilon) * scale
        result = result if bias is None else result + bias
    if node.outputs < 2:
        return result
    axes = list(range(axis, x.dim()))
    variance, mean = torch.var_mean(x.float(), axes, correction=0, keepdim=True)
    return result, mean, (variance + epsilon).rsqrt()


@row("RMSNormalization")
def rms_norm(node: Node, x: Tensor, scale: Tensor) -> Tensor:
    shape = list(x.shape[axis_of(node["axis"], x.dim()) :])
    return as_type(F.rms_norm(x, shape, eps=node["epsilon"]), scale.dtype) * scale


@row("LpNormalization")
def lp_normalization(node: Node, x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, node["p"], node["axis"], keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


@row("LRN")
def local_response(node: Node, x: Tensor) -> Tensor:
    size = node["size"]
    # PyTorch centres an even window on the other side.
    squares = widened(x).square().reshape(len(x), 1, x.shape[1], -1)
    padded = F.pad(squares, (0, 0, (size - 1) // 2, size // 2))
    means = F.avg_pool2d(padded, (size, 1), stride=1).reshape(x.shape)
    return as_type(x / (node["bias"] + node["alpha"] * means).pow(node["beta"]), x.dtype)
