"""ONNX's operators that mean something else in PopART."""

import torch

from popart._dialect.table import dialect_of, override, standard
from tremula.onnx import Lowering, Node, Value


@override("ArgMax", "ArgMin", "TopK")
def with_short_indices(lowering: Lowering, node: Node, *inputs: Value) -> tuple[Value, ...]:
    *values, indices = standard(lowering, node, inputs)
    if not dialect_of(lowering).building:
        indices = lowering.emit(lambda _, x: x.to(torch.int32), node, indices)
    return *values, indices
