"""What wrapping adds to the user's model: ``destroy()``, and weights that can be grouped."""

import copyreg
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from poptorch._logging import warn_once
from poptorch.enums import CommGroupType, VariableRetrievalMode
from tremula._torch.modules import callers

_EXECUTOR = "_poptorch_executor"


class TrainingCalls:
    """Counts a model's training calls, so that its inference wrappers see when to catch up."""

    count = 0


_training_calls = WeakIdKeyDictionary()
_suspended = WeakIdKeyDictionary()
_said: set[str] = set()


def training_calls(model: Any) -> TrainingCalls:
    if not isinstance(model, torch.nn.Module):
        return TrainingCalls()
    return _training_calls.setdefault(model, TrainingCalls())


def notice_clipping() -> None:
    """Warn if it is PyTorch's clipping that asks for a trained model's weights or gradients."""
    files = (frame.f_code.co_filename for frame in itertools.islice(callers(), 8))
    if torch.nn.utils.clip_grad.__file__ in files:
        warn_once(
            _said,
            "Gradients stay on the device, so clip_grad_norm_() and clip_grad_value_() do nothing. "
            "Pass max_grad_norm to an optimiser from poptorch.optim.",
        )


def trainer_of(model: Any) -> Any:
    """The live training executor that has wrapped ``model``, or None."""
    reference = vars(type(model)).get(_EXECUTOR)
    return reference and reference()


def is_wrapped(model: Any) -> bool:
    return _EXECUTOR in vars(type(model))


def suspend_wrapping(model: Any) -> None:
    """Give the model its trained weights and its own class, until ``resume_wrapping``."""
    if is_wrapped(model):
        model.copyWeightsToHostIfNeeded()
        _suspended[model] = type(model)
        unwrap(model)


def resume_wrapping(model: Any) -> None:
    wrapper = _suspended.pop(model, None)
    if wrapper is not None and wrapper.__bases__ == (type(model),):
        object.__setattr__(model, "__class__", wrapper)


def check_unwrapped(model: Any) -> None:
    if trainer_of(model) is not None:
        raise RuntimeError(
            "Model has already been wrapped in 'poptorch.trainingModel'. Call model.destroy() on "
            "the model to unwrap before wrapping again."
        )


def wrap(model: torch.nn.Module, executor: Any) -> None:
    """Give the model a subclass with the executor's ``destroy``. Copies do not inherit it."""
    check_unwrapped(model)
    unwrap(model)
    _said.clear()
    original: Any = type(model)

    def destroy(self: torch.nn.Module) -> None:
        if (trainer := trainer_of(self)) is not None:
            trainer.destroy()
        unwrap(self)

    def copyWeightsToHostIfNeeded(self: torch.nn.Module) -> bool:
        trainer = trainer_of(self)
        return trainer is not None and trainer.copyWeightsToHostIfNeeded()

    def fetching(name: str) -> Callable[..., Any]:
        # Stale tensors fetch themselves, but a few calls, such as torch.tensor(), go unseen.
        def method(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = getattr(original, name)(self, *args, **kwargs)
            if copyWeightsToHostIfNeeded(self) and name == "named_parameters":
                notice_clipping()
            return result

        return method

    def reduce_ex(self: torch.nn.Module, protocol: int) -> Any:
        function, arguments, *rest = original.__reduce_ex__(self, protocol)
        if arguments[:1] == (type(self),):
            # Pickle's usual constructor insists on the object's present class.
            function, arguments = vars(copyreg)["_reconstructor"], (original, object, None)
        return (function, arguments, *rest)

    members = {
        _EXECUTOR: weakref.ref(executor),
        "__module__": original.__module__,
        "__doc__": original.__doc__,
        "__reduce_ex__": reduce_ex,
        **{name: fetching(name) for name in ("__getattr__", "named_parameters", "named_buffers")},
        "destroy": destroy,
        "copyWeightsToHostIfNeeded": copyWeightsToHostIfNeeded,
    }
    object.__setattr__(model, "__class__", type(original.__name__, (original,), members))


def unwrap(model: Any) -> None:
    if is_wrapped(model):
        object.__setattr__(model, "__class__", type(model).__bases__[0])


class GroupableParameter(torch.nn.Parameter):
    """A weight reached through its executor. It shares the weight's memory."""

    _original: torch.nn.Parameter
    _set_grouping: Callable[[Any], None]

    @classmethod
    def of(
        cls, original: torch.nn.Parameter, set_grouping: Callable[[Any], None]
    ) -> "GroupableParameter":
        view = cls(original.detach(), original.requires_grad)
        view._original, view._set_grouping = original, set_grouping
        return view

    def replicaGrouping(
        self,
        comm_group_type: CommGroupType,
        shards: int,
        variable_retrieval_mode: VariableRetrievalMode,
    ) -> None:
        """Give each group of ``shards`` replicas its own slice of the weight's first axis."""
        self._set_grouping((comm_group_type, shards, variable_retrieval_mode))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._original.__reduce_ex__(protocol)
