"""Reductions, running totals and order statistics."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tremula.onnx._node import Node
from tremula.onnx._operators.common import (
    as_type,
    axes_of,
    axis_of,
    from_orderable,
    in_float,
    listed,
    orderable,
    scalar,
    signed,
    widened,
)
from tremula.onnx._table import row

Reduce = Callable[[Tensor, list[int]], Tensor]


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return signed(x).sum(axes, keepdim=True)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = signed(x).prod(axis, keepdim=True)
    return x


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    return in_float(lambda data: data.mean(axes, keepdim=True), x)


def _norm(x: Tensor, axes: list[int]) -> Tensor:
    return in_float(lambda data: torch.linalg.vector_norm(data, 2, axes, keepdim=True), x)


def _extreme(largest: bool) -> Reduce:
    def reduce(x: Tensor, axes: list[int]) -> Tensor:
        if all(x.shape[axis] for axis in axes):
            function = torch.amax if largest else torch.amin
            return from_orderable(function(orderable(x), axes, keepdim=True), x.dtype)
        neutral: float = not largest
        if x.is_floating_point():
            neutral = -torch.inf if largest else torch.inf
        elif x.dtype != torch.bool:
            neutral = torch.iinfo(x.dtype).min if largest else torch.iinfo(x.dtype).max
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return x.new_full(shape, neutral)

    return reduce


_REDUCTIONS: dict[str, Reduce] = {
    "ReduceL1": lambda x, axes: _sum(signed(x).abs(), axes),
    "ReduceL2": _norm,
    "ReduceLogSum": lambda x, axes: in_float(torch.log, _sum(x, axes)),
    "ReduceLogSumExp": lambda x, axes: in_float(
        lambda data: widened(data).logsumexp(axes, True), x
    ),
    "ReduceMax": _extreme(largest=True),
    "ReduceMean": _mean,
    "ReduceMin": _extreme(largest=False),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(signed(x).square(), axes),
}


@row(*_REDUCTIONS, static=("axes",))
def reduction(node: Node, x: Tensor, axes: Any) -> Tensor:
    function = _REDUCTIONS[node.op_type]
    axes = axes_of(listed(axes), x.dim())
    if not axes and not node.get("noop_with_empty_axes"):
        axes = list(range(x.dim()))
    if not axes:  # PyTorch reads no axes as all of them. The squares and logarithms still apply.
        return as_type(function(x.unsqueeze(0), [0]).squeeze(0), x.dtype)
    result = as_type(function(x, axes), x.dtype)
    return result if node["keepdims"] else result.squeeze(axes)


@row("ArgMax", "ArgMin")
def arg_extremum(node: Node, x: Tensor) -> Tensor:
    function = torch.argmax if node.op_type == "ArgMax" else torch.argmin
    axis, keep, x = node["axis"], bool(node["keepdims"]), orderable(x)
    if node.get("select_last_index"):
        return x.shape[axis] - 1 - function(x.flip(axis), axis, keep)
    return function(x, axis, keep)


@row("TopK", static=("k",))
def top_k(node: Node, x: Tensor, k: Any) -> tuple[Tensor, Tensor]:
    # ONNX gives a tie to the lower index. Only a stable sort promises that.
    axis, count = node["axis"], scalar(k)
    values, indices = orderable(x).sort(
        dim=axis, descending=bool(node.get("largest", 1)), stable=True
    )
    return from_orderable(values.narrow(axis, 0, count), x.dtype), indices.narrow(axis, 0, count)


@row("CumSum", "CumProd", static=("axis",))
def cumulative(node: Node, x: Tensor, axis: Any) -> Tensor:
    function, neutral = (torch.cumsum, 0) if node.op_type == "CumSum" else (torch.cumprod, 1)
    axis = axis_of(scalar(axis), x.dim())
    data = signed(x).flip(axis) if node["reverse"] else signed(x)
    if node["exclusive"] and x.shape[axis]:
        first = torch.full_like(data.narrow(axis, 0, 1), neutral)
        data = torch.cat([first, data.narrow(axis, 0, x.shape[axis] - 1)], axis)
    result = function(data, axis)
    return as_type(result.flip(axis) if node["reverse"] else result, x.dtype)


@row("LogCumSumExp")
def log_cumulative(node: Node, x: Tensor) -> Tensor:
    return x.logcumsumexp(axis_of(node["axis"], x.dim()))
