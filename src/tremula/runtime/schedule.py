"""Schedules, as plain data: which stage works on which chunk, tick by tick.

A chunk is the micro-batches that run as one computation. The actions of one tick do not
depend on each other across stages, so stages on different devices overlap.
"""

from collections.abc import Iterator
from typing import NamedTuple


class Action(NamedTuple):
    stage: int
    backward: bool
    chunk: int


Tick = list[Action]


def sequential(stages: int, chunks: int, training: bool) -> Iterator[Tick]:
    """Each chunk goes all the way through before the next one starts."""
    for chunk in range(chunks):
        for stage in range(stages):
            yield [Action(stage, False, chunk)]
        for stage in reversed(range(stages if training else 0)):
            yield [Action(stage, True, chunk)]


def pipelined(stages: int, chunks: int, training: bool) -> Iterator[Tick]:
    """One forward, one backward: once the pipeline is full, every stage does both in a tick.

    Stage ``s`` never holds the stashes of more than ``2 * (stages - s) - 1`` chunks, however
    many chunks there are.
    """
    depth = 2 * stages - 1 if training else stages
    for tick in range(chunks + depth - 1):
        actions = []
        for stage in range(stages):
            actions.append(Action(stage, False, tick - stage))
            if training:
                actions.append(Action(stage, True, tick - (depth - 1 - stage)))
        yield [action for action in actions if 0 <= action.chunk < chunks]
