"""What the benchmark asks of a side."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Result = dict[str, dict[str, np.ndarray]]
"""Sketches of tensors, by kind and by name. A side leaves out the kinds that it cannot read.

- ``forward``: the loss or the output, and how the buffers have changed.
- ``gradient``: the optimiser's first moment, which after one update is the gradient, scaled.
- ``change``: how the weights have changed.
"""

_BUCKETS, _ROWS_AT_ONCE = 1021, 256


@dataclass(frozen=True)
class Side:
    call: Callable[[], Any]
    """Does the workload once, and returns the loss or the output when it is on the host."""
    result: Callable[[Any], Result]
    """Takes what the first call returned."""
    state_bytes: Callable[[], int] | None = None
    """The weights and optimiser state that a side keeps beside the model. Given by the sides whose
    allocators may hold on to a call's memory, so that what is resident between calls is more."""


def sketch(x: Any) -> np.ndarray:
    """A few numbers that stand for a tensor (Charikar et al., 2002).

    Each element is added to a bucket with a random sign. That is linear, and keeps distances to
    within a few per cent, so every element is compared although no copy of a model is kept.
    """
    flat = np.asarray(x.detach().cpu() if isinstance(x, torch.Tensor) else x).reshape(-1)
    whole = len(flat) // _BUCKETS * _BUCKETS
    rows, total = flat[:whole].reshape(-1, _BUCKETS), np.zeros(min(len(flat), _BUCKETS))
    total[: len(flat) - whole] = flat[whole:]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(rows))
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        total += np.einsum("r,rb->b", signs[part], rows[part])
    return total


def sketches(tensors: Iterable[tuple[str, Any]]) -> dict[str, np.ndarray]:
    return {name: sketch(tensor) for name, tensor in tensors}


class Changes:
    """Remembers a model's weights and buffers, to tell later how far they have moved."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._weights = sketches(model.named_parameters())
        self._buffers = sketches(model.named_buffers())

    def of_weights(self, now: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {name: sketch(now[name]) - old for name, old in self._weights.items()}

    def of_model(self, model: torch.nn.Module, loss: Any | None) -> Result:
        now = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
        forward = {name: sketch(now[name]) - old for name, old in self._buffers.items()}
        if loss is not None:
            forward["loss"] = sketch(loss)
        return {"forward": forward, "change": self.of_weights(now)}


def output_result(output: Any) -> Result:
    return {"forward": {"output": sketch(output)}}
