"""Compiles the ``step()`` of an optimiser for which the engine has no rule.

It is captured as any other function is: its weights and state are tensors that it changes in
place, its counters are Python numbers that it stores, and the gradients are its arguments.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tremula._compile.batch import Batch
from tremula._compile.function import Function
from tremula._compile.recordings import Recordings
from tremula._compile.settings import Settings
from tremula._torch.eager import has_plain_step, note_step, unhooked_step
from tremula.errors import CaptureError

_GRAD: Any = Tensor.grad
_LEAST_SIZE = 16384
"""Of the average weight. What is gained is passes over memory, which small ones do not feel."""


class _Gradients(TorchFunctionMode):
    def __init__(self, gradients: dict[int, Tensor | None]) -> None:
        super().__init__()
        self._gradients = gradients

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function == _GRAD.__get__ and id(args[0]) in self._gradients:
            return self._gradients[id(args[0])]
        return function(*args, **(kwargs or {}))


def _step(optimizer: torch.optim.Optimizer, *gradients: Tensor | None) -> None:
    weights = [x for group in optimizer.param_groups for x in group["params"]]
    with _Gradients(dict(zip(map(id, weights), gradients, strict=True))):
        unhooked_step(optimizer)(optimizer)


def _schedules(optimizer: torch.optim.Optimizer) -> Iterator[tuple[int, Any]]:
    """The places whose numbers are expected to change."""
    yield from ((id(group), "lr") for group in optimizer.param_groups)
    yield from ((id(state), name) for state in optimizer.state.values() for name in state)


class TracedUpdate(Function):
    def __init__(self, settings: Settings) -> None:
        assert settings.optimizer is not None
        optimizer = self._optimizer = settings.optimizer
        function = functools.partial(_step, optimizer)
        super().__init__(
            replace(settings, function=function, stages=(), precision=None, strict=False)
        )
        self._recordings = Recordings(self._settings, functools.partial(_schedules, optimizer))
        self._started, self._given_up = False, False

    def take(self, weights: Sequence[Tensor]) -> None:
        """Step the optimiser, on the gradients in ``.grad``."""
        optimizer = self._optimizer
        # The first step, which makes the state, is unlike the rest.
        if self._started and not self._given_up and has_plain_step(optimizer):
            batch = Batch(tuple(x.grad for x in weights), {}, ())
            self._given_up = isinstance(self._compiled(batch, 1, None), CaptureError)
            if not self._given_up:
                return note_step(optimizer)
        if not self._started:
            sizes = [x.numel() for x in weights if x.grad is not None]
            self._started, self._given_up = True, sum(sizes) < _LEAST_SIZE * len(sizes)
        optimizer.step()
