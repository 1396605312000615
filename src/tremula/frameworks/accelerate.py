"""For loops written with Hugging Face Accelerate."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tremula

__all__ = ["compile"]


def compile(loss_fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile ``loss_fn(model, ...)``, where ``model`` is what ``accelerator.prepare`` returned.

    Pass the loss to ``accelerator.backward`` as before. ``options`` are ``tremula.compile``'s.
    """
    compiled = tremula.compile(loss_fn, gradients=True, **options)

    @functools.wraps(loss_fn)
    def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model, DistributedDataParallel):
            return compiled(model, *args, **kwargs)
        # The wrapper averages the gradients only of what its own forward() has returned.
        module = model.module
        model.module = _Calling(module, lambda: compiled(module, *args, **kwargs))
        try:
            return model(None)
        finally:
            model.module = module

    return call


class _Calling(nn.Module):
    """Has the state of ``module``, and the result of ``function``."""

    def __init__(self, module: nn.Module, function: Callable[[], Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, _: None) -> Any:
        return self.function()
