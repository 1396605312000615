"""The kernel operators of chains.

Maps have the shape ``[images, ..., channels]``. Their images fall into equal sets, each with its
own statistics. A map may come with a table of ``[sets, 3, channels]`` and an activation, and then
stands for ``activation((map - centre) * scale + shift)``. A gradient may come with the operand of
a normalisation and a table of ``[sets, 5, channels]``, and then stands for that operand's gradient.
Moments and sums are ``[sets, 2, channels]``. See ``native/normalised.h``.
"""

import ctypes
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tremula.kernels.library import Library, kernel_operator

NORMS = Library("channel_norms.cpp")
POINTWISE = Library("pointwise.cpp")
DEPTHWISE = Library("depthwise.cpp")
MAX_POOL = Library("max_pool.cpp")


class Kind(enum.IntEnum):
    NONE = 0
    RELU = 1
    CLAMP = 2
    LEAKY = 3
    SILU = 4
    HARDSWISH = 5
    GELU = 6
    GELU_TANH = 7


class Activation(NamedTuple):
    kind: int = 0
    first: float = 0.0
    """A clamp's lower bound, or a leak's slope."""
    second: float = 0.0


class Axis(NamedTuple):
    """How a window slides along the height or the width."""

    outputs: int = 1
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


_INPUT = "Tensor x, Tensor? table, int kind, float first, float second"
_GRADIENT = "Tensor gradient, Tensor? operand, Tensor? terms, int clamp, float low, float high"


def _dense(x: Tensor | None) -> Any:
    return None if x is None else x.contiguous()


def _table(table: Tensor | None) -> tuple[Tensor | None, int]:
    return _dense(table), _sets(table)


def _sets(table: Tensor | None) -> int:
    return 0 if table is None else table.shape[0]


def _matrix(x: Tensor) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]


def _sums(x: Tensor, sets: int) -> Tensor:
    return x.new_empty((sets, 2, x.shape[-1]), dtype=torch.float64)


def _geometry(x: Tensor, down: Sequence[int], across: Sequence[int]) -> Any:
    images, height, width, channels = x.shape
    return (ctypes.c_int64 * 14)(images, channels, height, *down, width, *across)


@kernel_operator("(Tensor x, int sets) -> Tensor")
def channel_moments(x: Tensor, sets: int) -> Tensor:
    """The sums of the values and of their squares."""
    moments = _sums(x, sets)
    NORMS.moments(*_matrix(x), _dense(x), moments, sets)
    return moments


@kernel_operator(
    "(Tensor moments, int groups, int count, Tensor? weight, Tensor? bias, float eps)"
    " -> (Tensor, Tensor, Tensor)"
)
def norm_table(
    moments: Tensor, groups: int, count: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The table, and each group's mean and variance. A set has ``count`` rows."""
    sets, _, channels = moments.shape
    table = moments.new_empty((sets, 3, channels), dtype=torch.float32)
    mean, variance = table.new_empty((sets, groups)), table.new_empty((sets, groups))
    sizes, affine = (sets, channels, groups, count), (_dense(weight), _dense(bias), eps)
    NORMS.tabulate(*sizes, _dense(moments), mean, variance, *affine, table)
    return table, mean, variance


@kernel_operator(
    "(Tensor mean, Tensor variance, Tensor? weight, Tensor? bias, float eps) -> Tensor"
)
def fixed_norm_table(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    channels = mean.shape[0]
    table = mean.new_empty((1, 3, channels))
    operands = map(_dense, (mean, variance, weight, bias))
    NORMS.tabulate(1, channels, channels, 1, None, *operands, eps, table)
    return table


@kernel_operator(
    "(Tensor sums, Tensor? moments, Tensor table, Tensor variance, int count, Tensor? weight,"
    " float eps) -> (Tensor, Tensor, Tensor, Tensor)"
)
def norm_table_backward(
    sums: Tensor,
    moments: Tensor | None,
    table: Tensor,
    variance: Tensor,
    count: int,
    weight: Tensor | None,
    eps: float,
) -> tuple[Tensor, ...]:
    """The gradient's table, and the gradients of the weight, the bias and the operand's bias.

    Fixed statistics have no moments.
    """
    sets, _, channels = table.shape
    results = [table.new_empty(shape) for shape in [(sets, 5, channels), *[(channels,)] * 3]]
    operands = map(_dense, (sums, moments, table, variance, weight))
    NORMS.tabulate_backward(sets, channels, variance.shape[-1], count, *operands, eps, *results)
    return tuple(results)


@kernel_operator(f"({_INPUT}, Tensor? residual, bool pooled) -> (Tensor, Tensor)")
def activate(x: Tensor, table: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The map, with a residual added before the activation, and if ``pooled`` each set's sum."""
    *activation, residual, pooled = rest
    result, sums = x.new_empty(x.shape), _sums(x, _sets(table) if pooled else 0)
    operands = (_dense(x), *_table(table), *activation, _dense(residual))
    NORMS.activate(*_matrix(x), *operands, result, sums if pooled else None)
    return result, sums


@kernel_operator(
    f"(Tensor gradient, Tensor? other, Tensor? spread, {_INPUT}, Tensor? residual, bool scaled,"
    " bool stored) -> (Tensor, Tensor)"
)
def activate_backward(
    gradient: Tensor,
    other: Tensor | None,
    spread: Tensor | None,
    x: Tensor,
    table: Tensor,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    """The gradient before the activation, if ``stored``, and its sums.

    The one after it is ``gradient + other``, plus a row of ``spread`` in each set.
    """
    *activation, residual, scaled, stored = rest
    result, sums = x.new_empty(x.shape if stored else 0), _sums(x, _sets(table))
    NORMS.activate_backward(
        *(*_matrix(x), _dense(gradient), _dense(other), _dense(spread)),
        *(_dense(x), *_table(table), *activation, _dense(residual)),
        *(scaled, result if stored else None, sums),
    )
    return result, sums


@kernel_operator(f"({_GRADIENT}) -> Tensor")
def norm_backward(gradient: Tensor, operand: Tensor, terms: Tensor, *clamp: Any) -> Tensor:
    result = operand.new_empty(operand.shape)
    operands = (_dense(gradient), _dense(operand), *_table(terms), *clamp)
    NORMS.operand_gradient(*_matrix(operand), *operands, result)
    return result


@kernel_operator(f"({_INPUT}, Tensor weight, Tensor? bias, int sets) -> (Tensor, Tensor)")
def pointwise(x: Tensor, table: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    """A 1x1 convolution, and its result's moments."""
    *activation, weight, bias, sets = rest
    result = x.new_empty((*x.shape[:-1], weight.shape[0]))
    moments = _sums(result, sets)
    POINTWISE.pointwise(
        *(*_matrix(x), weight.shape[0], _dense(x), *_table(table), *activation),
        *(_dense(weight), _dense(bias), result, moments, sets),
    )
    return result, moments


@kernel_operator(
    f"({_GRADIENT}, {_INPUT}, bool scaled, Tensor weight, bool for_input, bool for_weight)"
    " -> (Tensor, Tensor, Tensor)"
)
def pointwise_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The input's gradient before its activation, that gradient's sums, and the weight's."""
    gradient, operand, terms, *clamp = arguments[:6]
    x, table, *activation, scaled, weight, for_input, for_weight = arguments[6:]
    result, sums = x.new_empty(x.shape if for_input else 0), _sums(x, _sets(table))
    weight_gradient = weight.new_empty(weight.shape if for_weight else 0)
    POINTWISE.pointwise_backward(
        *(*_matrix(x), weight.shape[0], _dense(gradient), _dense(operand), *_table(terms), *clamp),
        *(_dense(x), *_table(table), *activation, scaled, _dense(weight)),
        *(result if for_input else None, sums, weight_gradient if for_weight else None),
    )
    return result, sums, weight_gradient


@kernel_operator(
    f"({_INPUT}, Tensor weight, Tensor? bias, int sets, int[] down, int[] across)"
    " -> (Tensor, Tensor)"
)
def depthwise(x: Tensor, table: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    """A convolution of each channel alone, and its result's moments."""
    *activation, weight, bias, sets, down, across = rest
    result, moments = x.new_empty((x.shape[0], down[0], across[0], x.shape[-1])), _sums(x, sets)
    DEPTHWISE.depthwise(
        *(_geometry(x, down, across), _dense(x), *_table(table), *activation),
        *(_dense(weight), _dense(bias), result, moments, sets),
    )
    return result, moments


@kernel_operator(
    f"({_GRADIENT}, {_INPUT}, bool scaled, Tensor weight, int[] down, int[] across)"
    " -> (Tensor, Tensor, Tensor)"
)
def depthwise_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The input's gradient before its activation, that gradient's sums, and the weight's."""
    gradient, operand, terms, *clamp = arguments[:6]
    x, table, *activation, scaled, weight, down, across = arguments[6:]
    results = x.new_empty(x.shape), _sums(x, _sets(table)), weight.new_empty(weight.shape)
    DEPTHWISE.depthwise_backward(
        *(_geometry(x, down, across), _dense(gradient), _dense(operand), *_table(terms), *clamp),
        *(_dense(x), *_table(table), *activation, scaled, _dense(weight), *results),
    )
    return results


@kernel_operator(f"({_INPUT}, int[] down, int[] across) -> (Tensor, Tensor)")
def max_pool(x: Tensor, table: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    """The largest value in each window, and the number of its tap."""
    *activation, down, across = rest
    shape = (x.shape[0], down[0], across[0], x.shape[-1])
    results = x.new_empty(shape), x.new_empty(shape)
    MAX_POOL.max_pool(_geometry(x, down, across), _dense(x), *_table(table), *activation, *results)
    return results


@kernel_operator(
    f"(Tensor gradient, Tensor winners, {_INPUT}, bool scaled, int[] down, int[] across)"
    " -> (Tensor, Tensor)"
)
def max_pool_backward(
    gradient: Tensor, winners: Tensor, x: Tensor, table: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    """The input's gradient before its activation, and that gradient's sums."""
    *activation, scaled, down, across = rest
    results = x.new_empty(x.shape), _sums(x, _sets(table))
    MAX_POOL.max_pool_backward(
        *(_geometry(x, down, across), _dense(gradient), _dense(winners)),
        *(_dense(x), *_table(table), *activation, scaled, *results),
    )
    return results
