"""Random operators. They draw from the engine's generator, and are never folded."""

from typing import Any

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from tremula.onnx._limits import check_size
from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value
from tremula.onnx._operators.common import scalar
from tremula.onnx._table import macro, row
from tremula.onnx._types import torch_dtype


@macro("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random_tensor(lowering: Lowering, node: Node, like: Value | None = None) -> Value:
    shape = like.shape if like else node["shape"]
    dtype = torch_dtype(node.get("dtype", like.element_type if like else TensorProto.FLOAT))
    check_size(shape)

    def draw(node: Node) -> Tensor:
        if "Normal" in node.op_type:
            return torch.randn(shape, dtype=dtype) * node["scale"] + node["mean"]
        return torch.rand(shape, dtype=dtype) * (node["high"] - node["low"]) + node["low"]

    return lowering.emit(draw, node, folds=False)


@row("Bernoulli", folds=False)
def bernoulli(node: Node, probabilities: Tensor) -> Tensor:
    dtype = torch_dtype(node["dtype"]) if "dtype" in node.attributes else probabilities.dtype
    return (torch.rand(probabilities.shape) < probabilities).to(dtype)


@row("Multinomial", folds=False)
def multinomial(node: Node, logits: Tensor) -> Tensor:
    bounds = logits.detach().float().softmax(1).cumsum(1)[:, None, :-1]
    draws = torch.rand(len(logits), node["sample_size"], 1)
    return (draws >= bounds).sum(2).to(torch_dtype(node["dtype"]))


def drop(node: Node, x: Tensor, ratio: Tensor | None, active: Tensor | None) -> Any:
    known = node.get("ratio", 0.5) if ratio is None else scalar(node.known(1))
    if known is not None and not 0 <= known < 1:
        raise ValueError(f"the ratio must be at least 0 and below 1, not {known}")
    if known is not None and active is None and node.outputs < 2:
        return F.dropout(x, known)
    rate = torch.tensor(known) if ratio is None else ratio.detach().float().reshape(())
    if active is not None:
        rate = rate * active.reshape(())
    mask = torch.rand(x.shape) >= rate
    return x * mask * (1 / (1 - rate)).to(x.dtype), mask if node.version >= 10 else mask.to(x.dtype)


@macro("Dropout")
def dropout(
    lowering: Lowering, node: Node, x: Value, ratio: Value | None = None, mode: Value | None = None
) -> tuple[Value, ...]:
    if mode is not None and not mode.static:
        return lowering.emit_all(drop, node, x, ratio, mode, folds=False)
    if node.version >= 12:
        active = mode is not None and scalar(mode.python)
    else:  # These opsets leave the choice to the runtime.
        active = lowering.training and not node.get("is_test")
    if active:
        return lowering.emit_all(drop, node, x, ratio, None, folds=False)
    mask = torch.ones((), dtype=torch.bool if node.version >= 10 else x.dtype).expand(x.shape)
    return lowering.emit(lambda _, data: data, node, x), Value(mask)
