"""PyTorch's element-wise operators as terms.

A formula takes an operator's arguments in the order of its schema, with a Term for each tensor.
It returns None for arguments that it does not cover.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tremula.kernels.elementwise.terms import Operand, Term, integer, term, where

aten = torch.ops.aten
Formula = Callable[..., Operand | None]
exp, sigmoid, sqrt = (functools.partial(Term, name) for name in ("exp", "sigmoid", "sqrt"))
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def _clamp(x: Operand, low: Operand | None, high: Operand | None) -> Operand:
    if isinstance(low, Term) or isinstance(high, Term) or low != low or high != high:
        x = x if low is None else Term("maximum", x, low)
        return x if high is None else Term("minimum", x, high)
    return Term("clamp", x, -math.inf if low is None else low, math.inf if high is None else high)


def _power(x: Term, exponent: float) -> Term | None:
    powers = {0.5: sqrt(x), 1: x, 2: x * x, 3: x * x * x}
    power = powers.get(abs(exponent))
    return 1 / power if power and exponent < 0 else power


def _gelu_gate(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        return sigmoid(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))
    return Term("normal_cdf", x)


def _gelu_backward(gradient: Term, x: Term, approximate: str) -> Term:
    if approximate != "tanh":
        return gradient * Term("gelu_slope", x)
    gate = _gelu_gate(x, approximate)
    slope = gate * (1 - gate) * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR)
    return gradient * (x * slope + gate)


def _silu_backward(gradient: Term, x: Term) -> Term:
    gate = sigmoid(x)
    return gradient * gate * (x * (1 - gate) + 1)


def _elu(x: Term, alpha: float, scale: float, input_scale: float) -> Term:
    return where(x <= 0, Term("expm1", x * input_scale) * (alpha * scale), x * scale)


def _elu_backward(
    gradient: Term, alpha: float, scale: float, input_scale: float, is_result: bool, x: Term
) -> Term:
    slope = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return gradient * where(x > 0, scale, slope * input_scale)


def _softplus(x: Term, beta: float, threshold: float) -> Term:
    return where(x * beta > threshold, x, Term("log1p", exp(x * beta)) / beta)


def _inside(x: Term, low: float, high: float, then: Operand) -> Term:
    return where(x > low, where(x < high, then, 0), 0)


def _both(operators: Any, formula: Formula) -> dict[Any, Formula]:
    return {operators.Tensor: formula, operators.Scalar: formula}


COMPARISONS: dict[Any, Formula] = {
    **_both(aten.lt, lambda x, y: x < y),
    **_both(aten.le, lambda x, y: x <= y),
    **_both(aten.gt, lambda x, y: x > y),
    **_both(aten.ge, lambda x, y: x >= y),
    **_both(aten.eq, lambda x, y: Term("equal", x, y)),
    **_both(aten.ne, lambda x, y: 1 - Term("equal", x, y)),
    aten.isnan.default: lambda x: 1 - Term("equal", x, x),
}
"""From floating-point numbers to truth values."""

MOVES: dict[Any, Formula] = {
    aten.clone.default: lambda x, *_: x,
    aten._to_copy.default: lambda x, *_: x,
    aten.copy.default: lambda old, new, *_: new,
    aten.where.self: where,
    **_both(aten.masked_fill, lambda x, mask, fill: where(mask, fill, x)),
    **dict.fromkeys([aten.zeros.default, aten.zeros_like.default], lambda *_: 0),
    **dict.fromkeys([aten.ones.default, aten.ones_like.default], lambda *_: 1),
    **dict.fromkeys([aten.full.default, aten.full_like.default], lambda _, fill, *rest: fill),
}
"""For floating-point numbers, and for truth values alone."""

LOGIC: dict[Any, Formula] = {
    **dict.fromkeys([aten.bitwise_not.default, aten.logical_not.default], lambda x: 1 - x),
    **dict.fromkeys([aten.bitwise_and.Tensor, aten.logical_and.default], lambda x, y: x * y),
    **dict.fromkeys(
        [aten.bitwise_or.Tensor, aten.logical_or.default], lambda x, y: Term("maximum", x, y)
    ),
}

INTEGERS: dict[Any, Formula] = {
    aten.add.Tensor: lambda x, y, alpha: Term("int_multiply_add", _bits(y), _bits(alpha), _bits(x)),
    aten.mul.Tensor: lambda x, y: Term("int_multiply_add", _bits(x), _bits(y), integer(0)),
    aten.bitwise_and.Scalar: lambda x, y: Term("int_and", x, _bits(y)),
}
"""For int32, in which stochastic rounding makes its noise."""


def _bits(x: Term | int) -> Term:
    return x if isinstance(x, Term) else integer(int(x))


ARITHMETIC: dict[Any, Formula] = {
    **_both(aten.add, lambda x, y, alpha: term(x) + y * alpha),
    **_both(aten.sub, lambda x, y, alpha: term(x) - y if alpha == 1 else term(x) + y * -alpha),
    **_both(aten.rsub, lambda x, y, alpha: y - x * alpha),
    **_both(aten.mul, lambda x, y: x * y),
    **_both(aten.div, lambda x, y: x / y),
    aten.addcmul.default: lambda x, y, z, value: x + y * value * z,
    aten.addcdiv.default: lambda x, y, z, value: x + y * value / z,
    aten.neg.default: lambda x: -x,
    aten.reciprocal.default: lambda x: 1 / x,
    aten.pow.Tensor_Scalar: _power,
    **dict.fromkeys(
        [aten.sign.default, aten.sgn.default], lambda x: where(x > 0, 1, where(x < 0, -1, 0))
    ),
    **{
        getattr(aten, name).default: functools.partial(Term, name)
        for name in ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid")
        + ("rsqrt", "maximum", "minimum")
    },
    **dict.fromkeys([aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default], _clamp),
    aten.clamp_min.default: lambda x, low: _clamp(x, low, None),
    aten.clamp_max.default: lambda x, high: _clamp(x, None, high),
    aten.relu.default: lambda x: _clamp(x, 0, None),
    aten.threshold.default: lambda x, threshold, fill: where(x <= threshold, fill, x),
    aten.threshold_backward.default: lambda g, x, threshold: where(x <= threshold, 0, g),
    aten.hardtanh_backward.default: lambda g, x, low, high: _inside(x, low, high, g),
    aten.leaky_relu.default: lambda x, slope: where(x > 0, x, x * slope),
    aten.leaky_relu_backward.default: lambda g, x, slope, _: where(x > 0, g, g * slope),
    aten.hardsigmoid.default: lambda x: term(_clamp(x + 3, 0, 6)) / 6,
    aten.hardsigmoid_backward.default: lambda g, x: _inside(x, -3, 3, g * (1 / 6)),
    aten.hardswish.default: lambda x: x * _clamp(x + 3, 0, 6) / 6,
    aten.hardswish_backward.default: lambda g, x: where(
        x <= -3, 0, where(x >= 3, g, g * (x * (1 / 3) + 0.5))
    ),
    aten.sigmoid_backward.default: lambda g, y: g * (1 - y) * y,
    aten.tanh_backward.default: lambda g, y: g * (1 - y * y),
    aten.silu.default: lambda x: x * sigmoid(x),
    aten.silu_backward.default: _silu_backward,
    aten.gelu.default: lambda x, approximate: x * _gelu_gate(x, approximate),
    aten.gelu_backward.default: _gelu_backward,
    aten.elu.default: _elu,
    aten.elu_backward.default: _elu_backward,
    aten.softplus.default: _softplus,
    aten.softplus_backward.default: lambda g, x, beta, threshold: where(
        x * beta > threshold, g, g * sigmoid(x * beta)
    ),
}
"""With a floating-point result."""

SLOW_IN_PYTORCH = {
    *(aten.where.self, aten.masked_fill.Scalar, aten.masked_fill.Tensor),
    *(aten.tanh.default, aten.sigmoid.default, aten.silu.default, aten.silu_backward.default),
    *(aten.gelu.default, aten.gelu_backward.default),
    *(aten.softplus.default, aten.softplus_backward.default),
}
"""Worth a pass even alone."""
