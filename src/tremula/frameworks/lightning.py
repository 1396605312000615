"""For Lightning 2."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities import apply_to_collection
from torchmetrics import Metric, MetricCollection

import tremula
from tremula._torch.modules import replaced
from tremula.capture import is_capturing

__all__ = ["Compile"]

_STEPS = ("training_step", "validation_step", "test_step")


class Compile(Callback):
    """Compiles the module's training, validation and test steps while the trainer runs.

    ``options`` are ``tremula.compile``'s.
    """

    def __init__(self, **options: Any) -> None:
        self._options = options

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.teardown(trainer, pl_module, stage)  # A run that failed had none.
        for name in _STEPS:
            if name == "training_step" and not pl_module.automatic_optimization:
                message = "With manual optimisation, training_step() is not compiled."
                warnings.warn(message, tremula.EagerWarning, stacklevel=1)
            elif is_overridden(name, pl_module):
                setattr(pl_module, name, _Step(pl_module, getattr(pl_module, name), self._options))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for name in _STEPS:
            if isinstance(step := vars(pl_module).get(name), _Step):
                delattr(pl_module, name)
                if getattr(pl_module, name) != step.__wrapped__:
                    setattr(pl_module, name, step.__wrapped__)


@dataclass
class _Later:
    """The result of a call that has been put off. It can only be logged or returned."""

    number: int


class _Step:
    """Logs and metrics are Python's business, so their calls are made after the compiled part."""

    def __init__(
        self, module: LightningModule, method: Callable[..., Any], options: dict[str, Any]
    ) -> None:
        self.__wrapped__, self._module = method, module
        function = functools.partial(_putting_off, module, method)
        self._compiled = tremula.compile(function, gradients=True, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, result, calls = self._compiled(*args, **kwargs)
        made: list[Any] = []

        def filled(values: Any) -> Any:
            return apply_to_collection(values, _Later, lambda later: made[later.number])

        for path, name, arguments, keywords in calls:
            method = getattr(self._module.get_submodule(path), name)
            made.append(method(*filled(arguments), **filled(keywords)))
        return filled(result) if calls else result


def _putting_off(
    module: LightningModule, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> tuple[Any, Any, list[Any]]:
    """The step's loss, its result, and the calls that remain to be made."""
    calls: list[Any] = []

    def put_off(path: str, name: str, /, *args: Any, **kwargs: Any) -> _Later:
        args, kwargs = apply_to_collection((args, kwargs), torch.Tensor, torch.Tensor.detach)
        calls.append((path, name, args, kwargs))
        return _Later(len(calls) - 1)

    with contextlib.ExitStack() as stack:
        for path, layer in module.named_modules() if is_capturing() else ():
            names = ["log", "log_dict"] if isinstance(layer, LightningModule) else []
            if isinstance(layer, Metric | MetricCollection):
                names = ["forward", "update", "compute", "reset"]
            stand_ins = {name: functools.partial(put_off, path, name) for name in names}
            stack.enter_context(replaced(layer, stand_ins))
        result = method(*args, **kwargs)
    return result.get("loss") if isinstance(result, Mapping) else result, result, calls
