"""Activation functions and the softmax family."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._node import Node
from tremula.onnx._operators.common import along, as_type, axis_of
from tremula.onnx._table import row

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "HardSwish": F.hardswish,
    "Mish": F.mish,
    "Relu": F.relu,
    "Sigmoid": torch.sigmoid,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
}
_WITH_ALPHA: dict[str, Callable[[Tensor, float], Tensor]] = {
    "Celu": F.celu,
    "Elu": F.elu,
    "LeakyRelu": F.leaky_relu,
    "Swish": lambda x, alpha: F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x),
    "ThresholdedRelu": lambda x, alpha: F.threshold(x, alpha, 0),
}


@row(*_PLAIN)
def plain(node: Node, x: Tensor) -> Tensor:
    return _PLAIN[node.op_type](x)


@row(*_WITH_ALPHA)
def with_alpha(node: Node, x: Tensor) -> Tensor:
    return _WITH_ALPHA[node.op_type](x, node["alpha"])


@row("Selu")
def selu(node: Node, x: Tensor) -> Tensor:
    return node["gamma"] * F.elu(x, node["alpha"])


@row("HardSigmoid")
def hard_sigmoid(node: Node, x: Tensor) -> Tensor:
    return (x * node["alpha"] + node["beta"]).clamp(0, 1)


@row("Gelu")
def gelu(node: Node, x: Tensor) -> Tensor:
    return F.gelu(x, approximate=node["approximate"])


@row("PRelu")
def prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    if node.version < 7 and slope.dim() == 1 and x.dim() > 1 and len(slope) == x.shape[1]:
        slope = along(slope, 1, x.dim())
    return torch.where(x > 0, x, x * slope)


@row("Shrink")
def shrink(node: Node, x: Tensor) -> Tensor:
    bias, limit = node["bias"], node["lambd"]
    return as_type(torch.where(x < -limit, x + bias, torch.where(x > limit, x - bias, 0)), x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    positions = along(torch.arange(x.shape[axis]), axis, x.dim())
    return (positions == x.argmax(axis, keepdim=True)).to(x.dtype)


_SOFTMAXES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Hardmax": _hardmax,
    "LogSoftmax": torch.log_softmax,
    "Softmax": torch.softmax,
}


def along_axis(
    function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int, opset: int
) -> Tensor:
    axis = axis_of(axis, x.dim())
    if opset >= 13 or axis == x.dim() - 1:
        return function(x, axis)
    # Earlier opsets treat everything from the axis on as one dimension.
    rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    return function(rows, 1).reshape(x.shape)


@row(*_SOFTMAXES)
def softmax(node: Node, x: Tensor) -> Tensor:
    return along_axis(_SOFTMAXES[node.op_type], x, node["axis"], node.version)
