"""Python numbers and strings that change from call to call, without a new capture for each.

During capture a Symbol takes the place of such a value. Arithmetic on it is noted, to be done
again on each call. Where it meets a tensor, it becomes an input of the graph. Whatever else
Python learns of it, such as the outcome of a comparison, is a condition for using the capture.
"""

import operator
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.graph import at_least_float

Formula = Callable[[Sequence[Any]], Any]
"""Computes something from one call's values."""


class Symbols:
    """What one capture has learned of a call's values."""

    def __init__(self) -> None:
        self._conditions: list[tuple[Formula, Any]] = []
        self._inputs: list[tuple[Formula, Any, Tensor]] = []
        self.any_fixed = False

    def new(self, index: int, value: Any) -> Any:
        """A Symbol for the call's value at ``index``."""
        self.require(lambda values: type(values[index]), type(value))
        return Symbol(self, operator.itemgetter(index), value)

    def require(self, formula: Formula, outcome: Any) -> Any:
        self._conditions.append((formula, outcome))
        return outcome

    def hold(self, values: Sequence[Any]) -> bool:
        """Whether the capture suits ``values``. If so, its inputs now have them."""
        try:
            for formula, outcome in self._conditions:
                if formula(values) != outcome:
                    return False
            for formula, array, _ in self._inputs:
                array[()] = formula(values)
        except (ArithmeticError, TypeError, ValueError):  # The function will raise it in its place.
            return False
        return True

    def tensor(self, formula: Formula, dtype: torch.dtype) -> Tensor:
        """A real scalar that ``hold`` keeps up to date."""
        tensor = torch.zeros((), dtype=dtype, device="cpu")
        self._inputs.append((formula, tensor.numpy(), tensor))
        return tensor


class Symbol:
    __slots__ = ("_formula", "_symbols", "_value")

    def __init__(self, symbols: Symbols, formula: Formula, value: Any) -> None:
        self._symbols, self._formula, self._value = symbols, formula, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)  # Asking for what it lacks reveals nothing.
        return getattr(fixed(self), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        """Its presence makes PyTorch accept a Symbol as any argument."""
        return function(*map(fixed, args), **{k: fixed(x) for k, x in (kwargs or {}).items()})


def formula_of(x: Any) -> Formula:
    return x._formula if type(x) is Symbol else lambda _: x


def fixed(x: Any) -> Any:
    """A Symbol's present value, which later calls must then have too."""
    if type(x) is not Symbol:
        return x
    x._symbols.any_fixed = True
    return x._symbols.require(x._formula, x._value)


def _present(x: Any) -> Any:
    return x._value if type(x) is Symbol else x


def symbolic(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pure function of numbers, made to take Symbols."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        symbols = next((x._symbols for x in args if type(x) is Symbol), None)
        if symbols is None or kwargs or not all(isinstance(x, Real) for x in args):
            return function(*map(fixed, args), **kwargs)
        formulas, value = list(map(formula_of, args)), function(*map(_present, args))

        def formula(values: Sequence[Any]) -> Any:
            return function(*[operand(values) for operand in formulas])

        if isinstance(value, Real) and type(value) is not bool:
            return Symbol(symbols, formula, value)
        return symbols.require(formula, value)

    return apply


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    apply = symbolic(function)

    def method(*args: Any) -> Any:
        if any(isinstance(x, Tensor) for x in args):
            return NotImplemented
        return apply(*(args[::-1] if reflected else args))

    return method


def _fixing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*map(fixed, args))


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_METHODS = {
    **{n: _method(getattr(operator, n)) for n in (*_BINARY, *_COMPARISONS, "neg", "pos", "abs")},
    **{"r" + n: _method(getattr(operator, n), reflected=True) for n in _BINARY},
    **{n: _method(getattr(operator, f"__{n}__")) for n in ("and", "or", "xor", "lshift", "rshift")},
    **{f.__name__: _method(f) for f in (bool, round)},
    **{f.__name__: _fixing(f) for f in (int, float, str, repr, format, hash, operator.index)},
}
for _name, _function in _METHODS.items():
    setattr(Symbol, f"__{_name}__", _function)

_ELEMENT_WISE = {
    *(*_BINARY, *_COMPARISONS, "div", "true_divide", "floor_divide", "remainder", "lerp"),
    *("clamp", "clip", "clamp_min", "clamp_max", "where", "masked_fill", "fill"),
    *(side + name for side in "ri" for name in (*_BINARY, "div")),
}
_OPERANDS = ("other", "exponent", "min", "max", "weight", "value")
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


def call_with_symbols(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], load: Callable[..., Tensor]
) -> Any:
    """Call a function of PyTorch. ``load(formula, dtype)`` gives an input of the graph."""
    if function is F.dropout and kwargs["training"] and not kwargs["inplace"]:
        (x,), rate = args, kwargs["p"]
        if 0 <= rate < 1:
            keep = torch.rand(x.shape) >= load(formula_of(rate), torch.float32)
            return (x * keep * load(formula_of(1 / (1 - rate)), at_least_float(x.dtype))).to(x)
    if function in (torch.tensor, torch.as_tensor) and type(args[0]) is Symbol:
        example = function(_present(args[0]), *args[1:], **kwargs)
        return load(formula_of(args[0]), at_least_float(example.dtype)).to(example, copy=True)
    name = getattr(function, "__name__", "").strip("_")
    if type(kwargs.get(_FACTORS.get(name, ""))) is Symbol and len(args) > 1:
        # The factor goes into one of the operands.
        factor, (x, y, *rest) = kwargs.pop(_FACTORS[name]), args
        y = call_with_symbols(torch.mul, (y, factor), {}, load)
        return function(x, y, *rest, **kwargs)
    operands = [*args, *(kwargs[name] for name in _OPERANDS if name in kwargs)]
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if name not in _ELEMENT_WISE or not tensors:
        return function(*map(fixed, args), **{name: fixed(x) for name, x in kwargs.items()})
    # As a Python number does, the input gives way to the tensors' type.
    leader = next((x for x in tensors if x.is_floating_point()), tensors[-1])

    def operand(x: Any) -> Any:
        if isinstance(x, bool) or not isinstance(x, Real):
            return fixed(x)
        dtype = torch.result_type(leader, 1 if isinstance(x, Integral) else 1.0)
        number = load(formula_of(x), at_least_float(dtype))
        return number if leader.dim() else number.to(dtype)

    named = {name: (operand if name in _OPERANDS else fixed)(x) for name, x in kwargs.items()}
    return function(*map(operand, args), **named)
