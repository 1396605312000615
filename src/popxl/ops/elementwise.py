"""Operators that work element by element, and broadcast as NumPy does.

One whose name ends in an underscore overwrites its first operand.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from popart._internal.ir.base import Function
from popart._internal.types import is_known, number
from popxl import dtypes
from popxl.ops.utils import cast_if_needed, check_same_type, emit, numbered, with_options
from popxl.tensor import Tensor, constant


def _unary(kind: str, function: Function, **settings: Any) -> Callable[[Tensor], Tensor]:
    def unary(t: Tensor) -> Tensor:
        return emit(kind, function, {"t": t}, **settings)

    return unary


def _of_floats(function: Function) -> Function:
    return lambda x: function(x if x.is_floating_point() else x.float())


def _with_in_place(kind: str, function: Function) -> tuple[Any, Any]:
    function = _of_floats(function)
    return _unary(kind, function), _unary(f"{kind}Inplace", function, in_place=True)


abs, negate, sign = (
    _unary("Abs", torch.abs),
    _unary("Negate", torch.neg),
    _unary("Sign", torch.sign),
)
ceil, floor = _unary("Ceil", torch.ceil), _unary("Floor", torch.floor)
sin, cos, tanh = _unary("Sin", torch.sin), _unary("Cos", torch.cos), _unary("Tanh", torch.tanh)
log, sqrt = _unary("Log", torch.log), _unary("Sqrt", torch.sqrt)
isnan = _unary("IsNaN", torch.isnan, dtype=dtypes.bool)
isinf = _unary("IsInf", torch.isinf, dtype=dtypes.bool)
exp, exp_ = _with_in_place("Exp", torch.exp)
relu, relu_ = _unary("Relu", torch.relu), _unary("ReluInplace", torch.relu, in_place=True)
gelu, gelu_ = _with_in_place("Gelu", functools.partial(F.gelu, approximate="tanh"))
geluerf, geluerf_ = _with_in_place("GeluErf", F.gelu)
swish, swish_ = _with_in_place("Swish", F.silu)


def log2(t: Tensor) -> Tensor:
    return emit("Log", torch.log2, {"t": t})


def isfinite(t: Tensor) -> Tensor:
    return identity(~(isnan(t) | isinf(t)), "isfinite_out")


def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    """A copy, under a new name."""
    return emit("Identity", lambda x: x, {"t": t}, name=output_name, moves=True)


rename = identity


def _scalar_last(function: Function, commutes: bool = False) -> Function:
    """A constant scalar becomes a number, unless nothing but constants meet."""

    def binary(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        if commutes and is_known(left) and not left.dim():
            left, right = right, left
        return function(left, right if is_known(left) else number(right))

    return binary


def _divide(left: torch.Tensor, right: Any) -> torch.Tensor:
    return torch.div(left, right, rounding_mode=None if left.is_floating_point() else "trunc")


def _binary(kind: str, function: Function, dtype: dtypes.dtype | None = None) -> Any:
    def binary(lhs: Tensor, rhs: Tensor) -> Tensor:
        if dtype is None:
            check_same_type(kind, lhs, rhs)
        return emit(kind, function, {"lhs": lhs, "rhs": rhs}, dtype)

    return binary


add = _binary("Add", _scalar_last(operator.add, commutes=True))
mul = _binary("Mul", _scalar_last(operator.mul, commutes=True))
sub = _binary("Subtract", _scalar_last(operator.sub))
div = _binary("Div", _scalar_last(_divide))
fmod = _binary("Fmod", _scalar_last(torch.fmod))
equal = _binary("Equal", torch.eq, dtypes.bool)


def greater(input: Tensor, other: Tensor) -> Tensor:
    return emit("Greater", torch.gt, {"input": input, "other": other}, dtypes.bool)


def fitting(function: Function) -> Function:
    """For a write in place, whose result must not be larger than its target."""

    def fitted(x: torch.Tensor, *others: Any, **options: Any) -> torch.Tensor:
        result = function(x, *others, **options)
        if result.numel() != x.numel():
            raise ValueError(f"a result of shape {list(result.shape)} cannot overwrite the first")
        return result if result.shape == x.shape else result.reshape(x.shape)

    return fitted


def add_(lhs: Tensor, rhs: Tensor) -> Tensor:
    function = fitting(_scalar_last(operator.add))
    return emit("AddLhsInplace", function, {"lhs": lhs, "rhs": rhs}, in_place=True)


def pow(t: Tensor, e: Any) -> Tensor:
    exponent = e if isinstance(e, Tensor) else constant(e)
    return emit("Pow", _scalar_last(torch.pow), {"t": t, "e": exponent})


def maximum(*ts: Tensor) -> Tensor:
    return emit("Max", lambda *xs: functools.reduce(torch.maximum, xs), numbered("ts", ts))


def _logical(kind: str, function: Function, **tensors: Tensor) -> Tensor:
    return emit(kind, function, {k: cast_if_needed(t, dtypes.bool) for k, t in tensors.items()})


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _logical("And", torch.logical_and, lhs=lhs, rhs=rhs)


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _logical("Or", torch.logical_or, lhs=lhs, rhs=rhs)


def logical_not(t: Tensor) -> Tensor:
    return _logical("Not", torch.logical_not, t=t)


def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    inputs = {"condition": cast_if_needed(condition, dtypes.bool), "lhs": lhs, "rhs": rhs}
    return emit("Where", torch.where, inputs, getattr(lhs, "dtype", None))


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    low, high = (None if math.isinf(limit) else limit for limit in (min, max))
    unbounded = low is None and high is None
    return emit("Clip", lambda x: x if unbounded else x.clamp(low, high), {"t": t})


clamp = clip


def _increment(increment: float, modulus: float) -> Function:
    return lambda x: torch.fmod(x + increment, modulus)


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    """``(t + increment) % modulus``."""
    return emit("IncrementMod", _increment(increment, modulus), {"t": t})


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    return emit("IncrementModInplace", _increment(increment, modulus), {"t": t}, in_place=True)


def factor(f: Any) -> Any:
    """A number, or a tensor of one element without its axes."""
    if not isinstance(f, torch.Tensor):
        return f
    return number(f.reshape(()) if f.dim() and f.numel() == 1 else f)


def scaled(x: torch.Tensor, f: Any) -> torch.Tensor:
    f = factor(f)
    return x if not isinstance(f, torch.Tensor) and f == 1 else x * f


def _scaled_sum(x: torch.Tensor, y: torch.Tensor, a: Any, b: Any) -> torch.Tensor:
    return scaled(x, a) + scaled(y, b)


def scaled_add(X: Tensor, Y: Tensor, a: float | Tensor = 1.0, b: float | Tensor = 1.0) -> Tensor:
    """``a * X + b * Y``."""
    return emit("ScaledAdd", *with_options(_scaled_sum, {"X": X, "Y": Y}, a=a, b=b))


def scaled_add_(X: Tensor, Y: Tensor, a: float | Tensor = 1.0, b: float | Tensor = 1.0) -> Tensor:
    parts = with_options(fitting(_scaled_sum), {"X": X, "Y": Y}, a=a, b=b)
    return emit("ScaledAddLhsInplace", *parts, in_place=True)


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    if {data_type, getattr(t, "dtype", None)} & {dtypes.float8_143, dtypes.float8_152}:
        raise TypeError(
            "cast takes no float8. Use pow2scale_cast_to_fp8 or pow2scale_cast_from_fp8."
        )
    return emit("Cast", lambda x: x, {"t": t}, data_type, f"{t.name}_{data_type.name}")
