"""Gradients of integer tensors, which PyTorch does not have.

The integer steps stay as they are. Those between a watched tensor and the loss get twins in double
precision, which the backward pass goes through. The gradient is truncated when it leaves.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tremula.onnx import Graph, Node, Value
from tremula.onnx.internal import Row, Step

_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_STOPS = ("Detach", "Cast")  # As in the SDK, a cast from or to an integer passes no gradient.
_OPERATORS = """Add Sub Mul Neg Abs Sum Max Min MatMul ReduceSum ReduceMax ReduceMin ReduceMedian
    Identity IdentityLoss Nop Reshape Flatten Squeeze Unsqueeze Transpose Concat Slice"""
_ARITHMETIC = frozenset(_OPERATORS.split())
"""Their operands are all data, and their first output has the data's type."""


def _widen(node: Node, x: Tensor) -> Tensor:
    return x.double()


def _double(value: Value) -> Value:
    return Value(torch.empty(value.shape, dtype=torch.float64, device="meta"))


def with_integer_gradients(graph: Graph, watched: Sequence[str], loss: str) -> Graph:
    """``watched`` and ``loss`` come to name their twins.

    If a way to the loss has another operator, the graph is returned as it is, and so is refused.
    """
    values = (graph.named[name] for name in watched if name not in graph.state)
    wanted = {value for value in values if value.dtype in _INTEGERS}
    if not wanted:
        return graph
    needed = {graph.named[loss]}
    for step in reversed(graph.steps):
        if step.node.op_type not in _STOPS and needed.intersection(step.outputs):
            needed.update(step.operands())
    steps: list[Step] = []
    twins: dict[Value, Value] = {}

    def twin(value: Value, step: Step) -> Value:
        if value not in twins:
            twins[value] = _double(value)
            steps.append(Step(Row(_widen), step.node, (value,), (twins[value],)))
        return twins[value]

    for step in graph.steps:
        operands, kind = step.operands(), step.node.op_type
        if kind in _STOPS or wanted.isdisjoint(operands) or needed.isdisjoint(step.outputs):
            steps.append(step)
            continue
        result, *others = step.outputs
        if kind not in _ARITHMETIC or step.guard is not None or not needed.isdisjoint(others):
            return graph
        inputs = tuple(twin(x, step) if x and x in operands else x for x in step.inputs)
        twins[result] = _double(result)
        outputs = (twins[result], *(Value(x.tensor) for x in others))
        steps += [step, replace(step, inputs=inputs, outputs=outputs)]
        wanted.add(result)
    names = {
        n: twins[x] for n in (*watched, loss) if (x := graph.named[n]) in twins and x in wanted
    }
    return replace(graph, steps=steps, named={**graph.named, **names})
