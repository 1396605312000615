"""Terms: expressions in the interpreter's instructions."""

import ctypes
from typing import Any, Union

import torch

Operand = Union["Term", float]


class Term:
    """Every value is a float32, in which true is 1 and false is 0, or else 32 raw bits.

    The name is that of an instruction in native/program.h, or is ``read`` or ``constant``.
    """

    def __init__(self, name: str, *operands: Operand, detail: Any = None) -> None:
        self.name, self.detail = name, detail
        self.operands: tuple[Term, ...] = tuple(map(term, operands))

    def __add__(self, other: Operand) -> "Term":
        return Term("add", self, other)

    def __sub__(self, other: Operand) -> "Term":
        return Term("subtract", self, other)

    def __rsub__(self, other: Operand) -> "Term":
        return Term("subtract", other, self)

    def __mul__(self, other: Operand) -> "Term":
        return self if other == 1 else Term("multiply", self, other)

    def __truediv__(self, other: Operand) -> "Term":
        return self if other == 1 else Term("divide", self, other)

    def __rtruediv__(self, other: Operand) -> "Term":
        return Term("divide", other, self)

    def __neg__(self) -> "Term":
        return self * -1

    def __lt__(self, other: Operand) -> "Term":
        return Term("less", self, other)

    def __le__(self, other: Operand) -> "Term":
        return Term("at_most", self, other)

    def __gt__(self, other: Operand) -> "Term":
        return Term("less", other, self)

    def __ge__(self, other: Operand) -> "Term":
        return Term("at_most", other, self)

    __radd__, __rmul__ = __add__, __mul__


def term(x: Operand) -> Term:
    if isinstance(x, Term):
        return x
    return integer(ctypes.c_int32.from_buffer(ctypes.c_float(x)).value)


def integer(bits: int) -> Term:
    return Term("constant", detail=bits)


def where(condition: Term, then: Operand, otherwise: Operand) -> Term:
    if condition.name in ("less", "at_most"):
        return Term(f"if_{condition.name}", *condition.operands, then, otherwise)
    return Term("if_true", condition, then, otherwise)


def rounded(x: Term, dtype: torch.dtype) -> Term:
    """To the nearest number of a floating-point type."""
    name = {torch.bfloat16: "round_bfloat16", torch.float16: "round_half"}.get(dtype)
    return x if name in (None, x.name) else Term(str(name), x)
