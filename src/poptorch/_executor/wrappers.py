"""The ways to get a ``PoplarExecutor``."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from poptorch._errors import require
from poptorch._executor import archive, user_model
from poptorch._executor.executor import PoplarExecutor
from poptorch.options import Options


def trainingModel(
    model: torch.nn.Module | PoplarExecutor,
    options: Options | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> PoplarExecutor:
    """Wrap a model whose ``forward`` computes a loss, so that each call also trains it.

    The default optimiser is SGD at 0.01. Reading the model's weights gives the trained values.
    """
    if isinstance(model, PoplarExecutor):
        model = model._user_model
    user_model.check_unwrapped(model)
    return PoplarExecutor(copy.copy(model), options, True, optimizer=optimizer, user_model=model)


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    """Wrap a model, or a function, for inference. It does not call ``eval()`` for you."""
    if isinstance(model, PoplarExecutor):
        model = model._user_model
    return PoplarExecutor(copy.copy(model), options, False, user_model=model)


def load(
    filename: archive.FileName, edit_opts_fn: Callable[[Options], object] | None = None
) -> PoplarExecutor:
    """Restore a wrapped model from ``save`` or ``compileAndExport``, compiled and ready to call.

    ``edit_opts_fn`` may change the options first. The file is unpickled, so load only those
    that you trust.
    """
    saved = archive.read(filename, with_model=True)
    require(
        saved.model is not None,
        f"{filename} is a valid PopTorch file but was created with 'export_model=False'. Wrap the "
        "model with inferenceModel or trainingModel, and call loadExecutable() on the result.",
    )
    if edit_opts_fn is not None:
        edit_opts_fn(saved.options)
    if saved.training:
        executor = trainingModel(saved.model, saved.options, saved.optimizer)
    else:
        executor = inferenceModel(saved.model, saved.options)
    executor._compile_saved(saved)
    if saved.rng_state is not None:
        executor.rng_state = saved.rng_state
    return executor
