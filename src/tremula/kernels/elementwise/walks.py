"""Walks: the order in which a loop meets a tensor's memory."""

import functools
import math
from collections.abc import Iterable, Sequence

Walk = tuple[tuple[int, int], ...]
"""The size and stride of each of some nested loops, from the outermost. It maps the count of
iterations to an offset. No two loops could be joined, so equal maps are equal tuples."""


def walk_of(loops: Iterable[tuple[int, int]]) -> Walk:
    joined: list[tuple[int, int]] = []
    for size, stride in loops:
        if joined and joined[-1][1] == size * stride:
            joined[-1] = (joined[-1][0] * size, stride)
        elif size != 1:
            joined.append((size, stride))
    return tuple(joined)


def length(walk: Walk) -> int:
    return math.prod(size for size, _ in walk)


def extent(walk: Walk) -> int:
    """How many elements it meets."""
    return math.prod(size for size, stride in walk if stride)


def _with_periods(walk: Walk) -> list[tuple[int, int, int]]:
    """Each loop, with the number of iterations that it takes to advance."""
    return [(size, stride, length(walk[at + 1 :])) for at, (size, stride) in enumerate(walk)]


@functools.lru_cache(4096)
def compose(first: Walk, second: Walk) -> Walk | None:
    """The walk that takes the offsets of ``first``, which has no gaps, as counts of ``second``."""
    loops = []
    for size, stride in first:
        if not stride:
            loops.append((size, 0))
        for inner_size, inner_stride, period in _with_periods(second):
            ends = (size * stride, inner_size * period)
            low, high = max(stride, period), min(ends)
            if low < high:
                if low % stride or low % period or high % low or max(ends) % high:
                    return None
                loops.append((high // low, inner_stride * (low // period)))
    return walk_of(loops)


@functools.lru_cache(4096)
def inverse(walk: Walk) -> Walk | None:
    """From offsets to counts, if the walk meets each element of a block of memory once."""
    loops, expected = [], 1
    for size, stride, period in sorted(_with_periods(walk), key=lambda loop: loop[1]):
        if stride != expected:
            return None
        loops.append((size, period))
        expected *= size
    return walk_of(reversed(loops))


def unrepeated(walk: Walk) -> Walk:
    """As if each repetition had its own copy of the memory, after the previous one."""
    loops, end = [], extent(walk)
    for size, stride in reversed(walk):
        loops.append((size, stride or end))
        end *= 1 if stride else size
    return walk_of(reversed(loops))


def row_length(walk: Walk) -> int | None:
    """The size of the innermost loop, if it alone stays on one element."""
    repeats = [at for at, (_, stride) in enumerate(walk) if not stride]
    return walk[-1][0] if repeats == [len(walk) - 1] else None


@functools.lru_cache(4096)
def periods(walk: Walk) -> frozenset[int]:
    return frozenset(period for _, _, period in _with_periods(walk))


def strides_at(walk: Walk, wanted: Sequence[int]) -> list[int]:
    """The strides of loops with the ``wanted`` periods, which include the walk's own."""
    loops = _with_periods(walk)
    return [next(stride * (p // own) for _, stride, own in loops if own <= p) for p in wanted]
