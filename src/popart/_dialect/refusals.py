"""The faults in ONNX's own operators that programs recognise by the SDK's text.

Any other fault gets the importer's message. What the SDK refuses only because it lacks it, runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from popart._dialect.table import refusal, spelled
from tremula.onnx import Node, Value
from tremula.onnx.internal import domain_of, find_schema, listed, type_name

Check = Callable[..., str | None]
_CHECKS: dict[str, list[Check]] = {}


def _checks(names: str) -> Callable[[Check], Check]:
    def register(function: Check) -> Check:
        for name in names.split():
            _CHECKS.setdefault(name, []).append(function)
        return function

    return register


def check(node: Node, inputs: Sequence[Any]) -> None:
    if inputs and not isinstance(inputs[0], Value):
        return
    if domain_of(node.proto) and node.op_type != "ReduceMedian":
        return
    for function in _CHECKS.get(node.op_type, ()):
        if message := function(node, *inputs):
            raise refusal(node, message)


def _kind(node: Node) -> str:
    schema = find_schema("", node.op_type, node.version)
    return f"ai.onnx.{node.op_type}:{schema.since_version if schema else node.version}"


def _op(node: Node) -> str:
    proto = node.proto
    kind = f"{proto.name} ({_kind(node)})" if proto.name else _kind(node)
    return f"Op({kind}, inputs=[{', '.join(proto.input)}], outputs=[{', '.join(proto.output)}])"


def _broadcasts(*shapes: Sequence[int]) -> bool:
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        return False
    return True


def _constant(value: Value | None) -> list[Any]:
    return listed(value.python) if value and value.static else []


@_checks("Add Sub Mul Div And Or Equal Greater Less")
def _operands(node: Node, *inputs: Value | None) -> str | None:
    if len(inputs) != 2 or inputs[0] is None or inputs[1] is None:
        return None
    left, right = inputs[0], inputs[1]
    if not node.get("broadcast") and not _broadcasts(left.shape, right.shape):
        return (
            f"np broadcasting failed on '{_op(node)}', frames {list(left.shape)} and "
            f"{list(right.shape)} are not aligned"
        )
    # Integers may differ: an index is 32 bits wide here, and 64 in the model.
    floating = left.dtype.is_floating_point or right.dtype.is_floating_point
    if floating and left.dtype != right.dtype and not scales_half(node, left, right):
        return (
            f"np broadcasting failed on '{_op(node)}', incompatible types "
            f"{type_name(left.element_type)} and {type_name(right.element_type)} "
            f"(shapes {spelled(left.shape)} and {spelled(right.shape)})"
        )
    return None


def scales_half(node: Node, *inputs: Value) -> bool:
    """Whether the node multiplies a float16 tensor by one float32 number."""
    half, single = sorted(inputs, key=lambda value: value.dtype.itemsize)
    types = half.dtype, single.dtype
    mixed = types == (torch.float16, torch.float32) and single.tensor.numel() == 1
    return mixed and node.op_type == "Mul"


@_checks("MatMul")
def _product(node: Node, left: Value, right: Value) -> str | None:
    for side, value in (("lhs", left), ("rhs", right)):
        if not value.shape:
            return f"{_op(node)} doesn't support scalar tensor input as the {side} input"
    if left.shape[-1] != right.shape[-2:][0]:
        first, second = node.proto.input
        return (
            f"{_op(node)} contracting dimensions unequal: lhs '{first}' {spelled(left.shape)}, "
            f"rhs '{second}' {spelled(right.shape)}"
        )
    return None


@_checks("Max Mean Min Sum")
def _same_shapes(node: Node, *inputs: Value) -> str | None:
    if node.version < 8 and len({(value.shape, value.dtype) for value in inputs}) > 1:
        return f"Inputs to {_kind(node)} do not all the same type & shape. Opset 8 broadcasts."
    return None


@_checks(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMedian ReduceMin "
    "ReduceProd ReduceSum ReduceSumSquare"
)
def _axes(node: Node, x: Value, axes: Value | None = None) -> str | None:
    rank = len(x.shape)
    for axis in node.get("axes") or _constant(axes):
        if not -rank <= axis < rank:
            return f"Axis {axis} is out of acceptable range [{-rank}, {rank - 1}]"
    return None


@_checks("Transpose")
def _permutation(node: Node, x: Value) -> str | None:
    order = node.get("perm")
    if order and len(order) != len(x.shape):
        return (
            f"Rank of permutation tensor {spelled(order)}, rank {len(order)} must be equal to "
            f"rank of input tensor, shape {spelled(x.shape)}, rank {len(x.shape)}."
        )
    return None


@_checks("Reshape")
def _unknown_sizes(node: Node, x: Value, shape: Value | None = None) -> str | None:
    if _constant(shape).count(-1) > 1:
        return "shape input to ReshapeOp can only use -1 to specify one unknown dimension"
    return None


@_checks("Expand")
def _expansion(node: Node, x: Value, shape: Value) -> str | None:
    if not _broadcasts(x.shape, sizes := _constant(shape)):
        return (
            f"Cannot expand {spelled(x.shape)} to {spelled(sizes)}: corresponding dimensions must "
            "have the same value or one of them must be 1"
        )
    return None


@_checks("Tile")
def _repeats(node: Node, x: Value, repeats: Value) -> str | None:
    subject = f"The repeats '{node.proto.input[1]}' of {_op(node)}"
    if not repeats.static:
        return f"{subject} must be of type Constant"
    if len(_constant(repeats)) != len(x.shape):
        return f"{subject} should have one element for each dimension of the data tensor"
    if min(_constant(repeats), default=0) < 0:
        return f"{subject} are invalid. Values must be non-negative in each shape dimension"
    return None


@_checks("Slice")
def _bounds(node: Node, x: Value, *bounds: Value | None) -> str | None:
    roles = zip(("starts", "ends", "axes", "steps"), node.proto.input[1:], bounds, strict=False)
    for role, name, value in roles:
        if value and not value.static:
            return (
                f"Need the value of the {_kind(node)} input '{role}' to determine the output "
                "shape, but was unable because [Tensor::getDataViaGraphTraversal] Could not work "
                f"out tensor data for {name}."
            )
    return None


@_checks("Resize")
def _scales_or_sizes(node: Node, *inputs: Value | None) -> str | None:
    if len(inputs) == 4 and all(value and value.tensor.numel() for value in inputs[2:]):
        return (
            "Resize op has inputs for `sizes` and `scales`. Only one of these tensors should be "
            "present. If `sizes` is needed, please pass an empty string as the name of `scales` "
            "in the input list ( resize([X, roi, '', sizes]) ). If the proto is not generated "
            "from the PopART Builder, please confirm that only one of the two tensors shall have "
            "data."
        )
    return None


@_checks("RNN GRU LSTM")
def _recurrence(node: Node, x: Value, weights: Value, *others: Value | None) -> str | None:
    directions = 2 if node["direction"] == "bidirectional" else 1
    if weights.shape[:1] == (1,) and directions == 2:
        return f"{_op(node)} has one direction's weights, so only supports forward or reverse"
    count = {"RNN": 1, "GRU": 2, "LSTM": 3}[node.op_type]
    names = [name.lower() for name in node.get("activations", ["tanh"] * 6)]
    if len(names) < count * directions:
        return f"{_op(node)} only supports {count} activation(s) a direction, but has {len(names)}"
    for setting in ("activation_alpha", "activation_beta"):
        if node.get(setting) and {"relu", "sigmoid", "tanh"}.issuperset(names):
            return f"{setting} is not supported by the activations of {_op(node)}, which take none"
    return None


@_checks("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")
def _seed(node: Node, *inputs: Value) -> str | None:
    if "seed" in node.attributes:
        return (
            f"{_kind(node)}: Optional seed attribute is not supported. Use "
            "session::setRandomSeed instead."
        )
    return None
