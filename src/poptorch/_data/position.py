"""Where a DataLoader has got to, so that a later run can carry on from there.

A pass is decided by the states of the random generators at its start. To resume, it is made
again from those, and the batches that were already taken are thrown away.
"""

import collections
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch


def read_generators(loader: Any) -> dict[str, Any]:
    """As types that ``torch.load`` accepts."""
    numpy: Any = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
        "torch": [generator.get_state() for generator in _generators(loader)],
    }


def write_generators(loader: Any, states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    for generator, state in zip(_generators(loader), states["torch"], strict=False):
        generator.set_state(state)


def _generators(loader: Any) -> list[torch.Generator]:
    owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    found = (getattr(owner, "generator", None) for owner in owners)
    return [torch.default_generator, *(x for x in found if isinstance(x, torch.Generator))]


class Pass:
    """An iterator that counts the batches that are taken from it."""

    def __init__(self, batches: Iterator[Any], position: dict[str, Any]) -> None:
        self._batches, self._position = batches, position

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._position.update(start=None, taken=0)
            raise
        self._position["taken"] += 1
        return batch


def replay(loader: Any, position: dict[str, Any], begin: Callable[[], Iterator[Any]]) -> Pass:
    """What is left of the pass that ``position`` lies in."""
    now = read_generators(loader)
    write_generators(loader, position["start"])
    try:
        batches = begin()
        collections.deque(itertools.islice(batches, position["taken"]), maxlen=0)
    finally:
        if position["now"] is not None:
            write_generators(loader, now)
    return Pass(batches, position)
