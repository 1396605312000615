"""``tremula.compile``: the front end that means what a plain PyTorch loop means."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tremula._compile.function import EagerWarning, Function
from tremula._compile.settings import Settings
from tremula._compile.step import Step
from tremula.plan import BACKENDS, Tuning

__all__ = ["EagerWarning", "compile"]


def compile(
    loss_fn: Callable[..., Any],
    optimizer: torch.optim.Optimizer | None = None,
    accumulation: int = 1,
    clip_norm: float | None = None,
    *,
    gradients: bool = False,
    iterations: int = 1,
    replicas: int = 1,
    shard: bool = False,
    stages: Sequence[torch.nn.Module] = (),
    recompute: bool = False,
    precision: torch.dtype | None = None,
    backend: str | None = None,
    strict: bool = False,
) -> Any:
    """Compile a training step or, without an optimiser, inference.

    ``step(*batch)`` means this, and works on your own tensors and ``optimizer.state``::

        optimizer.zero_grad()
        for micro_batch in split(batch, accumulation):
            (loss_fn(*micro_batch) / accumulation).backward()
        clip_grad_norm_(parameters, clip_norm)
        optimizer.step()
        optimizer.zero_grad()

    It returns what ``loss_fn`` does, with the mean loss.

    Args:
        loss_fn: A module or any function. Its loss comes alone, first in a tuple, or under the
            name ``loss``.
        optimizer: Its parameters are what trains.
        accumulation: The number of micro-batches that the tensors' first axis is split into.
        clip_norm: The limit of the gradients' norm, which ``step.grad_norm`` then reports.
        gradients: Without an optimiser: return a loss on which you call ``backward()``.
        iterations: The number of steps that one call takes, each on its part of the batch.
        replicas: Data parallelism. Under a launcher they are shared among the processes.
        shard: Each process keeps only its share of the optimiser's state.
        stages: The modules at which new stages of a pipeline begin.
        recompute: Recompute activations in the backward pass, to save memory.
        precision: Run ``loss_fn`` under ``torch.autocast`` with this type.
        backend: ``"auto"``, ``"direct"`` or ``"inductor"``. By default, ``TREMULA_BACKEND``'s.
        strict: Raise where a call would otherwise warn, and run eagerly.
    """
    if backend not in (None, *BACKENDS):
        raise ValueError(f"The back end must be one of {', '.join(BACKENDS)}, not {backend!r}.")
    tuning = Tuning() if backend is None else Tuning(backend=backend)
    settings = Settings(
        *(loss_fn, optimizer, accumulation, clip_norm, gradients, iterations, replicas, shard),
        *(tuple(stages), recompute, precision, tuning, strict),
    )
    return Function(settings) if optimizer is None else Step(settings)
