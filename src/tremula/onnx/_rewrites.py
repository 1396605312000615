"""Put back together the layers that exporters take apart.

A rule looks at the last step of a pattern and returns one step to take its place. The steps
that fed it disappear if nothing else reads them.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._node import Node, Value
from tremula.onnx._operators.common import along, listed
from tremula.onnx._operators.normalization import uses_batch_statistics
from tremula.onnx._step import Step
from tremula.onnx._table import STANDARD, Row


def live_steps(steps: Sequence[Step], roots: Sequence[Value]) -> list[Step]:
    wanted, kept = set(roots), []
    for step in reversed(steps):
        if step.node.written or wanted.intersection(step.outputs):
            wanted.update(step.operands())
            kept.append(step)
    return kept[::-1]


class _Mismatch(Exception):
    """The steps are not the rule's pattern."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Mismatch


def _is(step: Step, op_type: str) -> bool:
    node = step.node
    standard = node.op_type == op_type and step.row is STANDARD.find("", op_type, node.version)
    return standard and not (node.get("broadcast") and "axis" in node.attributes)


class _Matcher:
    def __init__(self, steps: Sequence[Step], roots: Sequence[Value]) -> None:
        self.producers = {value: step for step in steps for value in step.outputs}
        self.readers = Counter([*roots, *(value for step in steps for value in step.operands())])
        self.last = steps[0]

    def maybe(self, value: Any, op_type: str, readers: int = 1) -> Any:
        """The step that makes a value, if it is this operator and only the pattern reads it."""
        step = self.producers.get(value)
        if step is None or not _is(step, op_type) or self.readers[value] != readers:
            return None
        alike = (
            step.guard is self.last.guard and step.node.annotations == self.last.node.annotations
        )
        return step if alike else None

    def made_by(self, value: Any, op_type: str, readers: int = 1) -> Any:
        step = self.maybe(value, op_type, readers)
        _require(step)
        return step

    def either(self, step: Any, op_type: str) -> tuple[Any, Value]:
        """For a commutative step: the step that makes one operand, and the other operand."""
        for first, second in (step.inputs, step.inputs[::-1]):
            if found := self.maybe(first, op_type):
                return found, second
        raise _Mismatch

    def fused(self, function: Callable[..., Tensor], *inputs: Value | None) -> Step:
        _require(self.last.outputs[0].dtype.is_floating_point)
        return replace(self.last, row=Row(function), inputs=inputs)


def _number(value: Value) -> float:
    """A constant scalar's value; NaN, which equals nothing, for anything else."""
    return value.tensor.item() if value.static and value.shape in ((), (1,)) else math.nan


def _other_than(step: Any, number: float) -> Value:
    for first, second in (step.inputs, step.inputs[::-1]):
        if _number(second) == number:
            return first
    raise _Mismatch


def linear(node: Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return torch.addmm(bias, rows, weight).view(*x.shape[:-1], len(bias))


def _linear(match: _Matcher, add: Any) -> Step:
    product, bias = match.either(add, "MatMul")
    x, weight = product.inputs
    _require(len(weight.shape) == 2 and bias.shape == weight.shape[1:])
    return match.fused(linear, x, weight, bias)


def _last_axis_mean(match: _Matcher, value: Value) -> Value:
    step = match.made_by(value, "ReduceMean")
    x, *rest = step.inputs
    axes = listed(rest[0].python if rest and rest[0] else step.node.get("axes"))
    _require(step.node["keepdims"] and axes in ([-1], [len(x.shape) - 1]))
    return x


def _layer_norm(match: _Matcher, add: Any) -> Step:
    scaled, bias = match.either(add, "Mul")
    quotient, scale = match.either(scaled, "Div")
    centred, deviation = quotient.inputs
    x, mean = match.made_by(centred, "Sub", readers=2).inputs
    shifted = match.made_by(match.made_by(deviation, "Sqrt").inputs[0], "Add")
    variance, epsilon = shifted.inputs[0], _number(shifted.inputs[1])
    base, exponent = match.made_by(_last_axis_mean(match, variance), "Pow").inputs
    _require(base is centred and _number(exponent) == 2 and _last_axis_mean(match, mean) is x)
    _require(epsilon >= 0 and scale.shape == bias.shape == x.shape[-1:])

    def layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, scale.shape, scale, bias, epsilon)

    return match.fused(layer_norm, x, scale, bias)


def _factors(match: _Matcher, step: Any) -> list[Value]:
    """The three factors of two nested products."""
    inner, outer = match.either(step, "Mul")
    return [*inner.inputs, outer]


def _gelu(match: _Matcher, product: Any) -> Step:
    """``x / 2 * (1 + erf(x / sqrt(2)))``, or its approximation with tanh."""
    factors = [value for value in _factors(match, product) if _number(value) != 0.5]
    _require(len(factors) == 2)
    for x, term in (factors, factors[::-1]):
        with contextlib.suppress(_Mismatch):
            curve = _other_than(match.made_by(term, "Add"), 1)
            exact = match.maybe(curve, "Erf")
            inner, factor = _without_scale(match, (exact or match.made_by(curve, "Tanh")).inputs[0])
            _require(inner is x if exact else _is_cubic(match, inner, x))
            _require(math.isclose(factor, math.sqrt(0.5 if exact else 2 / math.pi), rel_tol=1e-6))
            _require(x.shape == product.outputs[0].shape)
            return match.fused(gelu if exact else tanh_gelu, x)
    raise _Mismatch


def gelu(node: Node, x: Tensor) -> Tensor:
    return F.gelu(x)


def tanh_gelu(node: Node, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _is_cubic(match: _Matcher, value: Value, x: Value) -> bool:
    """Whether ``value`` is ``x + 0.044715 * x**3``."""
    scaled, other = match.either(match.made_by(value, "Add"), "Mul")
    if other is not x:
        return False
    cube, factor = _without_scale(match, scaled.outputs[0])
    if power := match.maybe(cube, "Pow"):
        cubed = power.inputs[0] is x and _number(power.inputs[1]) == 3
    else:
        cubed = _factors(match, match.made_by(cube, "Mul")) == [x] * 3
    return cubed and math.isclose(factor, 0.044715, rel_tol=1e-6)


def silu(node: Node, x: Tensor) -> Tensor:
    return F.silu(x)


def _silu(match: _Matcher, product: Any) -> Step:
    sigmoid, x = match.either(product, "Sigmoid")
    _require(sigmoid.inputs[0] is x)
    return match.fused(silu, x)


def _without_scale(match: _Matcher, value: Value) -> tuple[Value, float]:
    """Splits ``x * c`` or ``x / c`` into x and a positive factor, and anything else trivially."""
    step = match.maybe(value, "Mul") or match.maybe(value, "Div")
    if step is None:
        return value, 1.0
    multiplies = step.node.op_type == "Mul"
    x, factor = step.inputs[::-1] if multiplies and step.inputs[0].static else step.inputs
    number = _number(factor)
    if not number > 0 or x.shape != value.shape:
        return value, 1.0
    return x, number if multiplies else 1 / number


def _softmax(match: _Matcher, weights: Value) -> Any:
    """The Softmax behind attention's weights, which may have had their NaNs made zeros."""
    if not (where := match.maybe(weights, "Where")):
        return match.made_by(weights, "Softmax")
    test, zero, plain = where.inputs
    _require(match.made_by(test, "IsNaN").inputs[0] is plain and _number(zero) == 0)
    return match.made_by(plain, "Softmax", readers=2)


def _attention(match: _Matcher, product: Any) -> Step:
    weights, value = product.inputs
    softmax = _softmax(match, weights)
    _require(softmax.node["axis"] in (-1, 3))
    scores, mask = softmax.inputs[0], None
    if masked := match.maybe(scores, "Add"):
        scores, mask = masked.inputs
        _require(scores.shape == weights.shape and len(mask.shape) >= 2)
    scores, scale = _without_scale(match, scores)
    query, keys = match.made_by(scores, "MatMul").inputs
    (query, query_scale), (keys, key_scale) = (_without_scale(match, x) for x in (query, keys))
    _require(
        all(len(x.shape) == 4 and x.shape[:2] == query.shape[:2] for x in (query, keys, value))
    )
    scale *= query_scale * key_scale

    def attention(node: Node, query: Tensor, keys: Tensor, value: Tensor, mask: Any) -> Tensor:
        return F.scaled_dot_product_attention(query, keys.mT, value, mask, scale=scale)

    return match.fused(attention, query, keys, value, mask)


def _folded_weight(node: Node, weight: Tensor, scale: Tensor, variance: Tensor) -> Tensor:
    factor = scale.double() * (variance.double() + node["epsilon"]).rsqrt()
    return (weight * along(factor, 0, weight.dim())).to(weight.dtype)


def _fold_batch_norm(match: _Matcher, norm: Any) -> Step:
    convolution = match.made_by(norm.inputs[0], "Conv")
    x, weight, *rest = convolution.inputs
    offset = rest[0] if rest else None
    _require(not uses_batch_statistics(norm.node) and norm.node.get("spatial", 1))
    _require(all(value.static for value in (weight, offset or weight, *norm.inputs[1:])))
    scale, bias, mean, variance = norm.inputs[1:]
    folded = norm.node.derived(_folded_weight, weight, scale, variance)
    centred = (offset.tensor if offset else 0) - mean.tensor.double()
    shift = _folded_weight(norm.node, centred, scale.tensor, variance.tensor) + bias.tensor
    inputs = x, folded, Value(shift.to(weight.dtype))
    return replace(convolution, inputs=inputs, outputs=norm.outputs)


_RULES: list[tuple[str, Callable[[_Matcher, Any], Step]]] = [
    ("Add", _layer_norm),
    ("Add", _linear),
    ("BatchNormalization", _fold_batch_norm),
    ("MatMul", _attention),
    ("Mul", _gelu),
    ("Mul", _silu),
]


def rewrite(steps: Sequence[Step], roots: Sequence[Value]) -> list[Step]:
    """Equivalent steps, which still make every value in ``roots``."""
    if not steps:
        return []
    match, result = _Matcher(steps, roots), []
    for step in steps:
        match.last = step
        for op_type, rule in _RULES:
            if _is(step, op_type):
                try:
                    step = rule(match, step)
                except _Mismatch:
                    continue
                match.producers.update(dict.fromkeys(step.outputs, step))
                break
        result.append(step)
    return live_steps(result, roots)
