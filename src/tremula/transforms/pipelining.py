"""Which stage works on which chunk, tick by tick.

A chunk is the micro-batches that run as one computation. The passes of one tick do not depend on
each other across stages, so stages on different devices overlap.
"""

from collections.abc import Iterator
from typing import NamedTuple


class Pass(NamedTuple):
    stage: int
    backward: bool
    chunk: int


class Period(NamedTuple):
    """Ticks that happen so many times, each time on the next chunks."""

    ticks: list[list[Pass]]
    times: int = 1


def sequential(stages: int, chunks: int, training: bool) -> list[Period]:
    """Each chunk goes all the way through before the next one starts."""
    passes = [Pass(stage, False, 0) for stage in range(stages)]
    passes += [Pass(stage, True, 0) for stage in reversed(range(stages if training else 0))]
    return [Period([[one] for one in passes], chunks)]


def pipelined(stages: int, chunks: int, training: bool) -> list[Period]:
    """One forward, one backward: once the pipeline is full, every stage does both in a tick."""
    depth = 2 * stages - 1 if training else stages

    def tick(number: int) -> list[Pass]:
        passes = []
        for stage in range(stages):
            passes.append(Pass(stage, False, number - stage))
            if training:
                passes.append(Pass(stage, True, number - (depth - 1 - stage)))
        return [one for one in passes if 0 <= one.chunk < chunks]

    full = max(chunks - depth + 1, 0)
    return [
        Period([tick(number) for number in range(depth - 1)]),
        *([Period([tick(depth - 1)], full)] if full else []),
        Period([tick(number) for number in range(depth - 1 + full, chunks + depth - 1)]),
    ]


def most_waiting(stage: int, stages: int, chunks: int) -> int:
    """The most chunks that are between a pipelined stage's forward and backward passes."""
    return min(2 * (stages - stage) - 1, chunks)


def unrolled(periods: list[Period]) -> Iterator[list[Pass]]:
    for ticks, times in periods:
        for later in range(times):
            for tick in ticks:
                yield [one._replace(chunk=one.chunk + later) for one in tick]
