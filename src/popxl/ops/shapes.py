"""Operators that rearrange elements.

One whose name ends in an underscore gives a view: a write to it reaches its operands.
"""

import builtins
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from popart._internal.ir.base import Function
from popxl.ops.utils import add_op, emit, handle_negative_axis, numbered, results_of
from popxl.tensor import Tensor

Numbers = int | Sequence[int | None] | None


def _move(kind: str, function: Function, t: Tensor, restore: Function | None = None) -> Tensor:
    kind += "Inplace" * bool(restore)
    return emit(kind, function, {"t": t}, restore=restore, moves=True)


def _reshaping(shape: Iterable[int]) -> Function:
    sizes = tuple(int(size) for size in shape)
    if any(size < -1 or size == 0 for size in sizes):
        raise ValueError(f"Invalid shape value in reshape: {sizes}. Each must be positive, or -1.")
    if sizes.count(-1) > 1:
        raise ValueError(f"Reshape shape can contain at most one '-1' value, unlike {sizes}.")
    return lambda x: x.reshape(sizes)


def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    return _move("Reshape", _reshaping(shape), t)


def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    return _move("Reshape", _reshaping(shape), t, lambda new, old: [new.reshape(old.shape)])


def flatten(t: Tensor) -> Tensor:
    return reshape(t, (-1,))


def flatten_(t: Tensor) -> Tensor:
    return reshape_(t, (-1,))


def squeeze(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Without ``axes``, or without all axes of length one."""
    ones = [axis for axis, size in enumerate(t.shape) if size == 1]
    chosen = ones if axes is None else [handle_negative_axis(t, axis) for axis in axes]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"Axes contains duplicates: {axes}")
    for axis in set(chosen).difference(ones):
        raise ValueError(f"Can't squeeze axis '{axis}' of a tensor of shape {t.shape}.")
    return reshape(t, [size for axis, size in enumerate(t.shape) if axis not in chosen])


def _order(t: Tensor, permutation: Iterable[int] | None) -> list[int]:
    order = [*reversed(range(t.rank))] if permutation is None else [*permutation]
    if beyond := tuple(axis for axis in order if axis >= t.rank):
        raise ValueError(
            f"Values in permutation must be less than the rank {t.rank}, not {beyond}."
        )
    return [handle_negative_axis(t, axis) for axis in order]


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """By default, all axes are reversed."""
    order = _order(t, permutation)
    return _move("Transpose", lambda x: x.permute(order), t)


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    order = _order(t, permutation)
    back = sorted(range(len(order)), key=order.__getitem__)
    return _move("Transpose", lambda x: x.permute(order), t, lambda new, _: [new.permute(back)])


def detach(t: Tensor) -> Tensor:
    """No gradient passes through it."""
    return _move("Detach", torch.detach, t)


def detach_(t: Tensor) -> Tensor:
    return _move("Detach", torch.detach, t, lambda new, _: [new])


def _spans(t: Tensor, *settings: Numbers) -> list[tuple[int, range]]:
    """Each axis that is cut, and the positions that it keeps."""
    lists = [x if x is None else [*x] if isinstance(x, Iterable) else [x] for x in settings]
    if len(lengths := {len(x) for x in lists if x is not None}) > 1:
        raise ValueError(f"All inputs must have same length, unlike {settings}.")
    count = lengths.pop()
    starts, stops, steps = (x or [None] * count for x in lists[:3])
    axes: Any = lists[3] or range(count)
    if not all(-t.rank <= axis < t.rank for axis in axes):
        raise ValueError(f"A tensor of rank {t.rank} cannot be sliced along the axes {[*axes]}.")
    pairs = zip(axes, map(builtins.slice, starts, stops, steps), strict=True)
    spans = [(axis, range(t.shape[axis])[span]) for axis, span in pairs]
    return [(axis, span) for axis, span in spans if span != range(t.shape[axis])]


def _cut(x: torch.Tensor, spans: Sequence[tuple[int, range]]) -> torch.Tensor:
    for axis, span in spans:
        x = torch.ops.aten.slice(x, axis, *_rising(span))
        x = x.flip(axis) if span.step < 0 else x
    return x


def _rising(span: range) -> tuple[int, int, int]:
    return (
        (min(span[0], span[-1]), max(span[0], span[-1]) + 1, abs(span.step)) if span else (0, 0, 1)
    )


def _pasted(
    new: torch.Tensor, old: torch.Tensor, spans: Sequence[tuple[int, range]]
) -> torch.Tensor:
    if not spans:
        return new
    axis, span = spans[0]
    part = _pasted(new, _cut(old, spans[:1]), spans[1:])
    return old.slice_scatter(part.flip(axis) if span.step < 0 else part, axis, *_rising(span))


def slice(
    t: Tensor,
    start: Numbers = None,
    stop: Numbers = None,
    step: Numbers = None,
    axis: Numbers = None,
) -> Tensor:
    """``start:stop:step`` along each ``axis``, which by default are the first."""
    if start is None and stop is None and step is None:
        return t
    spans = _spans(t, start, stop, step, axis)
    return _move("Slice", lambda x: _cut(x, spans), t)


def slice_(
    t: Tensor,
    start: Numbers = None,
    stop: Numbers = None,
    step: Numbers = None,
    axis: Numbers = None,
) -> Tensor:
    if start is None and stop is None and step is None:
        return t
    spans = _spans(t, start, stop, step, axis)
    return _move("Slice", lambda x: _cut(x, spans), t, lambda new, old: [_pasted(new, old, spans)])


def subsample(t: Tensor, strides: int | Sequence[int]) -> Tensor:
    """Every so many elements along each of the first axes."""
    steps = [strides] if isinstance(strides, int) else strides
    if len(steps) > t.rank or min(steps, default=1) < 1:
        raise ValueError(f"subsample takes at most {t.rank} positive strides here, not {strides}.")
    spans = _spans(t, None, None, steps, None)
    return _move("Subsample", lambda x: _cut(x, spans), t)


def split(t: Tensor, splits: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Into so many equal parts, or into parts of these lengths."""
    if isinstance(splits, int) and t.shape[axis] % splits:
        raise ValueError(
            f"Split {splits} does not equally divide tensor axis {axis} of length {t.shape[axis]}."
        )
    sizes = [t.shape[axis] // splits] * splits if isinstance(splits, int) else [*map(int, splits)]
    types = [t.dtype] * len(sizes)
    return results_of(add_op("Split", lambda x: x.split(sizes, axis), {"t": t}, types, moves=True))


def _join(kind: str, ts: Iterable[Tensor], axis: int, restore: Function | None = None) -> Tensor:
    tensors = list(ts)
    if len(types := {tensor.dtype for tensor in tensors}) != 1:
        raise TypeError(f"All inputs to a concat operation must have the same type: {types}")
    inputs = numbered("ts", tensors)
    return emit(kind, lambda *xs: torch.cat(xs, axis), inputs, restore=restore, moves=True)


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _join("Concat", ts, axis)


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _join(
        "ConcatInplace", ts, axis, lambda new, *old: new.split([x.shape[axis] for x in old], axis)
    )
