"""For the ``Trainer`` of Hugging Face Transformers, and its subclasses."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

from tremula.frameworks import accelerate

__all__ = ["compile"]

Trainer = TypeVar("Trainer", bound=Any)


def compile(trainer: Trainer, **options: Any) -> Trainer:
    """Compile the trainer's ``compute_loss``, for training and evaluation, and return the trainer.

    The model itself is left as it is. ``options`` are ``tremula.compile``'s.
    """
    if not hasattr(trainer, "compute_loss") or isinstance(trainer, type):
        raise TypeError(f"Expected a transformers.Trainer that has been made, not {trainer!r}.")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.args.n_gpu > 1:
        raise ValueError(
            "DeepSpeed, FSDP and DataParallel move weights during the forward pass, so they "
            "cannot be compiled. For several GPUs, start a process for each with torchrun."
        )
    compiled = accelerate.compile(functools.partial(_loss, trainer.compute_loss), **options)

    @functools.wraps(trainer.compute_loss)
    def compute_loss(model: nn.Module, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return compiled(model, dict(inputs), *args, **kwargs)

    trainer.compute_loss = compute_loss
    return trainer


def _loss(
    compute: Callable[..., Any], model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    return compute(model, dict(inputs), *args, **kwargs)  # It may take the labels out.
