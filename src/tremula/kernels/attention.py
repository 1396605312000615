"""Attention that keeps no scores, and skips those that a mask hides.

Operands are ``[lanes, batch, heads, rows, columns]``. Results and gradients lie in memory with
the rows before the heads, as the projections on either side want them.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tremula.kernels.cuda import attention as on_gpu
from tremula.kernels.cuda import checked
from tremula.kernels.library import Library, kernel_operator

LIBRARY = Library("attention.cpp")


class Settings(NamedTuple):
    """A score is ``scale * query @ key.mT + bias`` where ``visible``, and ``fill`` elsewhere."""

    scale: float
    causal: bool = False
    safe: bool = True
    """Whether a query that sees no key gives zeros, rather than NaN."""
    fill: float = -math.inf
    threshold: float = 0.0
    keeps_below: bool = False
    """Whether dropout keeps the weights whose draws are below the threshold, or the others."""
    boost: float = 1.0
    """What dropout multiplies the weights that it keeps by."""


_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? visible, Tensor? seeds, "
    "float scale, bool causal, bool safe, float fill, float threshold, bool keeps_below, "
    "float boost"
)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Heads(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *_fields(ctypes.c_int64, "lane_step batch_step head_step row_step"),
    )


class _Problem(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_int64, "lanes batch heads key_heads queries keys depth value_depth"),
        *_fields(ctypes.c_int64, "causal safe"),
        ("scale", ctypes.c_double),
        *_fields(_Heads, "query key value bias visible"),
        ("fill", ctypes.c_double),
        ("seeds", ctypes.c_void_p),
        ("keeps_below", ctypes.c_int64),
        *_fields(ctypes.c_double, "threshold boost"),
    )


class _Gradients(ctypes.Structure):
    _fields_ = _fields(_Heads, "result of_result of_query of_key of_value of_bias")


class _Call:
    """Describes tensors to the kernel, and keeps alive the copies that some need."""

    def __init__(self) -> None:
        self._kept: list[Tensor] = []

    def heads(self, x: Tensor | None, dtype: torch.dtype = torch.float32) -> _Heads:
        if x is None:
            return _Heads()
        if x.dtype != dtype:
            raise TypeError(f"An operand of attention is {x.dtype}, not {dtype}")
        if x.stride(4) != 1 and x.shape[4] > 1:
            distinct = x[tuple(slice(None if step else 1) for step in x.stride()[:4])]
            x = distinct.contiguous().expand(x.shape)
            self._kept.append(x)
        return _Heads(x.data_ptr(), *x.stride()[:4])

    def problem(self, operands: Sequence[Any]) -> Any:
        query, key, value, bias, visible, seeds, *settings = operands
        lanes, batch, heads, queries, depth = query.shape
        key_heads, keys, value_depth = value.shape[2:]
        shape = (lanes, batch, heads, queries, keys)
        if seeds is not None:
            self._kept.append(seeds := seeds.long().contiguous())
        problem = _Problem(
            *(lanes, batch, heads, key_heads, queries, keys, depth, value_depth),
            query=self.heads(query),
            key=self.heads(key),
            value=self.heads(value),
            bias=self.heads(None if bias is None else bias.expand(shape)),
            visible=self.heads(None if visible is None else visible.expand(shape), torch.bool),
            seeds=None if seeds is None else seeds.data_ptr(),
            **Settings(*settings)._asdict(),
        )
        return ctypes.byref(problem)


def _rows_first(like: Tensor, columns: int) -> Tensor:
    lanes, batch, heads, rows, _ = like.shape
    return like.new_empty((lanes, batch, rows, heads, columns)).transpose(2, 3)


@kernel_operator(f"({_SCHEMA}) -> (Tensor, Tensor)")
def attention(*operands: Any) -> tuple[Tensor, Tensor]:
    """The result, and two numbers for each query that give its weights again."""
    query, _, value = operands[:3]
    result = _rows_first(query, value.shape[4])
    statistics = query.new_empty((*query.shape[:4], 2), dtype=torch.float32)
    if not result.numel() or not value.numel():
        return result.zero_(), statistics.zero_()
    if checked.takes_triton(query):
        on_gpu.FORWARD((result, statistics), *operands)
    elif not query.is_meta:
        call = _Call()
        LIBRARY.attend(call.problem(operands), ctypes.byref(call.heads(result)), statistics)
    return result, statistics


@kernel_operator(
    f"(Tensor gradient, Tensor result, Tensor statistics, bool biased, {_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
def attention_backward(
    gradient: Tensor, result: Tensor, statistics: Tensor, biased: bool, *operands: Any
) -> tuple[Tensor, ...]:
    """The gradients of the query, the key, the value and, if ``biased``, the scores."""
    query, _, value = operands[:3]
    found = [_rows_first(x, x.shape[4]) for x in operands[:3]]
    of_bias = statistics.new_zeros((*query.shape[:4], value.shape[3]) if biased else 0)
    if not result.numel() or not value.numel():
        return *(x.zero_() for x in found), of_bias
    if checked.takes_triton(query):
        on_gpu.BACKWARD((*found, of_bias), gradient, result, statistics, biased, *operands)
    elif not query.is_meta:
        call = _Call()
        tensors = map(call.heads, (result, gradient, *found, of_bias if biased else None))
        gradients = ctypes.byref(_Gradients(*tensors))
        LIBRARY.attend_backward(call.problem(operands), gradients, statistics.contiguous())
    return *found, of_bias


class Attention(torch.autograd.Function):
    """Takes the tensors of ``attention``, and then its ``Settings`` as one argument."""

    @staticmethod
    def forward(context: Any, *operands: Any) -> Tensor:
        *tensors, context.settings = operands
        result, statistics = attention(*tensors, *context.settings)
        context.save_for_backward(result, statistics, *tensors)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        result, statistics, *tensors = context.saved_tensors
        biased = context.needs_input_grad[3]
        *found, of_scores = attention_backward(
            gradient, result, statistics, biased, *tensors, *context.settings
        )
        of_bias = of_scores.sum_to_size(tensors[3].shape) if biased else None
        return *found, of_bias, None, None, None
