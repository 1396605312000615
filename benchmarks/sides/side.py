"""What the benchmark asks of a side."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Side:
    call: Callable[[], Any]
    """Does the workload once, and returns when the result is on the host."""
    result: Callable[[], np.ndarray]
    """How training has changed the weights, or else the model's output, flat."""


class Changes:
    """Remembers a model's weights, to tell later how far they have moved."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._start = {name: _array(weight) for name, weight in model.named_parameters()}

    def of(self, weights: Mapping[str, Any]) -> np.ndarray:
        start, self._start = self._start, {}  # Once, so that it is not counted as memory.
        return np.concatenate([(_array(weights[n]) - old).ravel() for n, old in start.items()])


def _array(x: Any) -> np.ndarray:
    return np.array(x.detach().cpu().numpy() if isinstance(x, torch.Tensor) else x, np.float32)
