"""Operators that reduce each row of a tensor, and then use the result, as terms.

A formula takes the length of a row and the operator's arguments, and gives all its results.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from tremula.kernels.elementwise.formulas import exp
from tremula.kernels.elementwise.terms import Term, where

aten = torch.ops.aten


class Rule(NamedTuple):
    formula: Callable[..., Sequence[Term]]
    extra_passes: int
    """How much longer PyTorch's kernel takes, in passes over the tensor."""
    summed: Collection[int] = ()
    """The results that are sums over all rows."""


def _sum(x: Term) -> Term:
    return Term("row_sum", x)


def _layer_norm(
    row: int, input: Term, weight: Term | None, bias: Term | None, eps: float, **_: Any
) -> list[Term]:
    mean = _sum(input) / row
    centred = input - mean
    rstd = Term("rsqrt", _sum(centred * centred) * (1 / row) + eps)
    y = centred * rstd * (weight or 1)
    return [y + bias if bias else y, mean, rstd]


def _layer_norm_backward(
    row: int, grad_out: Term, input: Term, mean: Term, rstd: Term, weight: Term | None, **_: Any
) -> list[Term]:
    normalised, gradient = (input - mean) * rstd, grad_out * (weight or 1)
    along = normalised * (_sum(gradient * normalised) / -row) + _sum(gradient) / -row
    return [(gradient + along) * rstd, grad_out * normalised, grad_out]


def _softmax(row: int, self: Term, **_: Any) -> list[Term]:
    weights = exp(self - Term("row_largest", self))
    return [weights * (1 / _sum(weights))]


def _safe_softmax(row: int, self: Term, **_: Any) -> list[Term]:
    """A row that is all minus infinity gives zeros."""
    largest = Term("row_largest", self)
    weights = exp(self - where(largest > -math.inf, largest, 0))
    total = _sum(weights)
    return [weights * where(total <= 0, 0, 1 / total)]


def _softmax_backward(row: int, grad_output: Term, output: Term, **_: Any) -> list[Term]:
    return [(grad_output - _sum(grad_output * output)) * output]


RULES: dict[Any, Rule] = {
    aten.native_layer_norm.default: Rule(_layer_norm, 0),
    aten.native_layer_norm_backward.default: Rule(_layer_norm_backward, 0, summed=(1, 2)),
    aten._softmax.default: Rule(_softmax, 1),
    aten._safe_softmax.default: Rule(_safe_softmax, 8),
    aten._softmax_backward_data.default: Rule(_softmax_backward, 0),
}
