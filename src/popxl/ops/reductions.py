"""Reductions over one axis, several, or by default all."""

import builtins
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from popart._internal.ir.base import Function
from popart._internal.rows import borrowed
from popxl import dtypes
from popxl.ops.utils import add_op, emit, results_of
from popxl.tensor import Tensor

Axes = int | Iterable[int] | None


def _axes(t: Tensor, axis: Axes) -> list[int]:
    return [*range(t.rank)] if axis is None else [*axis] if isinstance(axis, Iterable) else [axis]


def _reduction(kind: str, function: Function) -> Callable[..., Tensor]:
    def reduction(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        axes = _axes(t, axis)
        return emit(kind, lambda x: function(x, axes, bool(keepdims)), {"t": t})

    return reduction


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_floating_point() else x.double()


def _product(x: torch.Tensor, axes: list[int], keep: bool) -> torch.Tensor:
    for axis in sorted((axis % x.dim() for axis in axes), reverse=True):
        x = x.prod(axis, keep)
    return x


sum = _reduction("ReduceSum", torch.sum)
mean = _reduction("ReduceMean", lambda x, *how: _wide(x).mean(*how))
max, min = _reduction("ReduceMax", torch.amax), _reduction("ReduceMin", torch.amin)
prod = _reduction("ReduceProd", _product)
l1 = _reduction("ReduceL1", lambda x, *how: x.abs().sum(*how))
l2 = _reduction("ReduceL2", lambda x, *how: torch.linalg.vector_norm(_wide(x), 2, *how))
sumsquare = _reduction("ReduceSumSquare", lambda x, *how: (x * x).sum(*how))
logsum = _reduction("ReduceLogSum", lambda x, *how: x.sum(*how).log())
logsumexp = _reduction("ReduceLogSumExp", lambda x, *how: _wide(x).logsumexp(*how))


def median(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The lower of two middle values."""
    function = borrowed("ReduceMedian", 1, axes=_axes(t, axis), keepdims=keepdims)
    return results_of(add_op("ReduceMedian", function, {"t": t}, [t.dtype, dtypes.int32]))[0]


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return emit("ArgMax", lambda x: x.argmax(dim, bool(keepdim)), {"t": t}, dtypes.int32)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return emit("ArgMin", lambda x: x.argmin(dim, bool(keepdim)), {"t": t}, dtypes.int32)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    inputs = {"t": t, "dim": t._ensure_tensor(dim, dtypes.int64)}
    return emit("CumSum", lambda x, _: x.cumsum(dim), inputs)


def topk(
    t: Tensor,
    k: int,
    axis: int,
    largest: bool,
    sorted: bool,
    available_memory_proportion: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The values, and their positions. They are always sorted."""
    op = add_op("TopK", lambda x: x.topk(k, axis, bool(largest)), {"t": t}, [t.dtype, dtypes.int32])
    op.setAvailableMemoryProportion(available_memory_proportion)
    values, positions = results_of(op)
    return values, positions


def histogram(t: Tensor, levels: Sequence[float], absolute_of_input: bool) -> Tensor:
    """How many elements lie below the first level, from each level to the next, and above."""
    if not builtins.all(low < high for low, high in itertools.pairwise(levels)):
        raise ValueError(f"The input levels `{levels}` is not a monotonically increasing list.")

    def count(x: torch.Tensor) -> Any:
        values = (x.abs() if absolute_of_input else x).reshape(-1, 1)
        reached = (values >= torch.tensor([*levels], dtype=torch.float32)).sum(0)
        pad = torch.nn.functional.pad
        return pad(reached, (1, 0), value=len(values)) - pad(reached, (0, 1))

    return emit("Histogram", count, {"t": t}, dtypes.uint32)


def lamb_square(t: Tensor) -> Tensor:
    """The sum of squares, in float32. Of a shard, it is that shard's alone."""
    return emit("LambSquare", lambda x: x.float().square().sum(), {"t": t}, dtypes.float32)
