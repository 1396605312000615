"""Arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tremula.onnx._node import Node
from tremula.onnx._operators.common import (
    as_type,
    from_orderable,
    in_float,
    orderable,
    restored,
    scalar,
    signed,
)
from tremula.onnx._table import row

_FLOATING: dict[str, Callable[[Tensor], Tensor]] = {
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atanh": torch.atanh,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "Reciprocal": torch.reciprocal,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Sqrt": torch.sqrt,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
}
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "BitwiseNot": torch.bitwise_not,
    "Ceil": torch.ceil,
    "Floor": torch.floor,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Round": torch.round,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Sub": torch.sub,
    "Xor": torch.logical_xor,
}
_COMPARISONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
}


def _aligned(node: Node, left: Tensor, right: Tensor) -> Tensor:
    """Before opset 7, ``axis`` says where the right operand's dimensions start."""
    if not node.get("broadcast") or node.get("axis") is None:
        return right
    trailing = left.dim() - right.dim() - node["axis"] % max(left.dim(), 1)
    return right.reshape(*right.shape, *[1] * trailing)


@row(*_FLOATING)
def floating(node: Node, x: Tensor) -> Tensor:
    return in_float(_FLOATING[node.op_type], x)


@row(*_UNARY)
def unary(node: Node, x: Tensor) -> Tensor:
    return restored(_UNARY[node.op_type](signed(x)), x)


@row("Abs")
def absolute(node: Node, x: Tensor) -> Tensor:
    return x.abs() if x.dtype.is_signed else x


@row("Sign")
def sign(node: Node, x: Tensor) -> Tensor:
    if x.is_floating_point():
        return torch.where(x.isnan(), x, x.sign())
    return x.sign() if x.dtype.is_signed else (signed(x) != 0).to(x.dtype)


@row(*_BINARY)
def binary(node: Node, left: Tensor, right: Tensor) -> Tensor:
    right = _aligned(node, left, right)
    return restored(_BINARY[node.op_type](signed(left), signed(right)), left)


@row(*_COMPARISONS)
def compare(node: Node, left: Tensor, right: Tensor) -> Tensor:
    return _COMPARISONS[node.op_type](orderable(left), orderable(_aligned(node, left, right)))


def _divide_uint64(left: Tensor, right: Tensor) -> Tensor:
    """Halving the dividend makes it a valid int64; the remainder then settles the last bit."""
    dividend, divisor = left.long(), right.long()
    half = (dividend >> 1) & (2**63 - 1)
    quotient = torch.where(divisor < 0, 0, torch.div(half, divisor, rounding_mode="trunc") * 2)
    remainder = (dividend - quotient * divisor).to(torch.uint64)
    return quotient + (orderable(remainder) >= orderable(right))


@row("Div")
def divide(node: Node, left: Tensor, right: Tensor) -> Tensor:
    right = _aligned(node, left, right)
    if left.is_floating_point():
        return left / right
    divisor = node.guarded(signed(right), 1)
    if left.dtype == torch.uint64:
        return _divide_uint64(left, divisor.to(torch.uint64)).to(left.dtype)
    return restored(torch.div(signed(left), divisor, rounding_mode="trunc"), left)


@row("Mod")
def modulo(node: Node, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == torch.uint64:
        return (left.long() - divide(node, left, right).long() * right.long()).to(left.dtype)
    function = torch.fmod if node["fmod"] else torch.remainder
    result = function(signed(left), node.guarded(signed(right), 1))
    if left.is_floating_point() and not node["fmod"]:
        return result.copysign(right)  # Only a zero can have the other sign.
    return restored(result, left)


@row("Pow")
def power(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    if base.is_floating_point() and exponent.numel() == 1 and exponent.dim() <= base.dim():
        known = node.known(1)
        if known is not None:
            return base.pow(scalar(known))
    return as_type(base.pow(signed(_aligned(node, base, exponent))), base.dtype)


@row("BitShift")
def bit_shift(node: Node, x: Tensor, amount: Tensor) -> Tensor:
    left = node.choice("direction", {"LEFT": True, "RIGHT": False})
    bits, count = x.long(), amount.long()
    inside = (count >= 0) & (count < 8 * x.element_size())
    count = torch.where(inside, count, 0)
    shifted = bits << count if left else bits >> count
    if not left and x.dtype == torch.uint64:
        shifted = shifted & ~((torch.full_like(count, -1) << (63 - count)) << 1)
    beyond = bits >> 63 if not left and x.dtype.is_signed else torch.zeros_like(bits)
    return torch.where(inside, shifted, beyond).to(x.dtype)


@row("Max", "Min")
def extremum(node: Node, *tensors: Tensor) -> Tensor:
    function = torch.maximum if node.op_type == "Max" else torch.minimum
    return from_orderable(functools.reduce(function, map(orderable, tensors)), tensors[0].dtype)


@row("Sum")
def total(node: Node, *tensors: Tensor) -> Tensor:
    return functools.reduce(torch.add, tensors)


@row("Mean")
def mean(node: Node, *tensors: Tensor) -> Tensor:
    return total(node, *tensors) / len(tensors)


@row("Clip")
def clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if low is None and high is None:
        limit = torch.finfo(x.dtype).max if node.version < 11 else None
        if limit is None:
            return x
        return x.clamp(max(node.get("min", -limit), -limit), min(node.get("max", limit), limit))
    known = [scalar(node.known(index)) for index in (1, 2)]
    if x.is_floating_point() and [item is None for item in known] == [low is None, high is None]:
        return x.clamp(*known)
    bounds = [None if bound is None else orderable(bound.reshape(())) for bound in (low, high)]
    return from_orderable(orderable(x).clamp(*bounds), x.dtype)


@row("Where")
def where(node: Node, condition: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return restored(torch.where(condition, signed(left), signed(right)), left)


@row("IsNaN")
def is_nan(node: Node, x: Tensor) -> Tensor:
    return (x.float() if x.element_size() == 1 else x).isnan()


@row("IsInf")
def is_inf(node: Node, x: Tensor) -> Tensor:
    x = x.float() if x.element_size() == 1 else x
    positive = (x == torch.inf) & bool(node["detect_positive"])
    return positive | ((x == -torch.inf) & bool(node["detect_negative"]))
