"""Annotations that tune IPU hardware. They are checked as the SDK does, and change no value."""

import numbers
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from poptorch._errors import create_error, require
from poptorch._ops import context
from poptorch._options.base import require_type
from poptorch.enums import MultiConvPlanType, OverlapMode
from tremula.capture.containers import flatten, rebuild
from tremula.ops.inspection import call_count, use_count
from tremula.plan import Strategy

_CONVOLUTION = torch.ops.aten.convolution.default


def nop(tensor: Tensor) -> Tensor:
    """Return ``tensor``."""
    context.require_tensor(tensor, "nop must take a torch.tensor argument")
    return tensor


def _check_proportion(share: Any, what: str) -> None:
    if not (isinstance(share, numbers.Real) and 0 <= float(share) <= 1):
        raise create_error(f"{what} must be from 0 to 1, not {share!r}.")


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    """Return ``tensor``. On an IPU, this limits the temporary memory of what computed it."""
    context.require_tensor(tensor, "You may only set available memory for torch.tensor values")
    _check_proportion(available_memory_proportion, "The available memory proportion")
    context.note_hint("set_available_memory", available_memory_proportion)
    return tensor


def _among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in others)


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    """Return the inputs, for use in their place. On an IPU, they load during computation."""
    require_type(mode, OverlapMode, "mode")
    compilation, tensors = context.current(), flatten(input_tensors)
    if compilation is None or mode is OverlapMode.NoOverlap:
        return input_tensors
    if not all(_among(tensor, compilation.inputs) for tensor in tensors):
        raise create_error(
            "poptorch.set_overlap_for_input applied on a node which is not a tensor input to the "
            "model. Apply it first, to forward()'s own argument."
        )
    compilation.overlapped_inputs += tensors
    context.note_hint("set_overlap_for_input", mode.name)
    return rebuild(input_tensors, [tensor.view_as(tensor) for tensor in tensors])


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    """Return the outputs, to be returned. On an IPU, they leave during computation."""
    require_type(mode, OverlapMode, "mode")
    compilation, tensors = context.current(), flatten(output_tensors)
    if compilation is None or mode is OverlapMode.NoOverlap:
        return output_tensors
    marked = [tensor.view_as(tensor) for tensor in tensors]
    context.note_hint("set_overlap_for_output", mode.name)
    compilation.overlapped_outputs += zip(tensors, marked, strict=True)
    return rebuild(output_tensors, marked)


def check_overlap(compilation: context.Compilation, outputs: Sequence[Tensor]) -> None:
    """The checks that have to wait until ``forward`` has returned."""
    for index, tensor in enumerate(compilation.inputs):
        if _among(tensor, compilation.overlapped_inputs) and use_count(tensor) > 1:
            raise create_error(
                "poptorch.set_overlap_for_input must be the only op applied to an input. This is "
                f"not the case for input {index} to the model. Use the tensor that it returns."
            )
    for original, marked in compilation.overlapped_outputs:
        if not _among(marked, outputs):
            raise create_error(
                "poptorch.set_overlap_for_output applied on a node which is not a tensor output "
                "to the model. Return its result from forward()."
            )
        if _among(original, outputs):
            raise create_error(
                "poptorch.set_overlap_for_output cannot be used with a tensor that is returned "
                "twice. Please check all returned tensors including those nested in tuples/lists."
            )
    if not compilation.overlapped_inputs and not compilation.overlapped_outputs:
        return
    if compilation.options._execution_strategy._kind is Strategy.PIPELINED:
        raise create_error(
            "Overlapped IO is not supported with poptorch.PipelinedExecution. If you are using "
            "only one IPU, please switch to poptorch.ShardedExecution."
        )
    if not compilation.options.TensorLocations.exists("numIOTiles"):
        raise create_error(
            "No IO tiles allocated. You must allocate at least 32 IO tiles using "
            "poptorch.Options().TensorLocations.numIOTiles."
        )


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class MultiConv:
    """A context for independent convolutions, which an IPU would run side by side.

    Each setting takes one value for all the convolutions, or a list with one for each.
    """

    __module__ = "poptorch"  # Saved models name this class.

    def __init__(self) -> None:
        self._settings: dict[str, list[Any]] = {}
        self._convolutions_before = 0

    def _store(self, name: str, value: Any) -> Self:
        self._settings[name] = [] if value is None else _each(value)
        return self

    def availableMemoryProportions(self, value: float | Sequence[float] | None) -> Self:
        shares = [0.0] if value is None else _each(value)
        require(
            shares and all(isinstance(share, float) and 0 <= share <= 1 for share in shares),
            f"Invalid available memory proportion! Give floats from 0 to 1, not {value!r}.",
        )
        return self._store("availableMemoryProportions", value)

    def partialsTypes(self, value: torch.dtype | Sequence[torch.dtype]) -> Self:
        if not all(dtype in (torch.float32, torch.float16) for dtype in _each(value)):
            raise ValueError("Invalid partials types. Expecting torch.float or torch.half")
        return self._store("partialsTypes", value)

    def enableConvDithering(self, value: bool | Sequence[bool] | None) -> Self:
        if value is not None and not all(isinstance(flag, bool) for flag in _each(value)):
            raise ValueError("value must be bool or list of bools")
        return self._store("enableConvDithering", value)

    def planType(self, value: MultiConvPlanType | None) -> Self:
        require(
            value is None or isinstance(value, MultiConvPlanType),
            f"Invalid plan type! Give a poptorch.MultiConvPlanType, not {value!r}.",
        )
        return self._store("planType", value)

    def perConvReservedTiles(self, value: int) -> Self:
        require_type(value, int, "The number of tiles")
        return self._store("perConvReservedTiles", value)

    def cycleBackOff(self, value: float) -> Self:
        require_type(value, float, "The cycle back-off")
        return self._store("cycleBackOff", value)

    def __enter__(self) -> None:
        if compilation := context.current():
            if compilation.in_multi_conv:
                raise create_error("Nested poptorch.MultiConv is not supported. Remove one.")
            compilation.in_multi_conv = True
            context.note_hint("MultiConv", self._settings or "")
            self._convolutions_before = call_count(_CONVOLUTION)

    def __exit__(self, error: object, *_: object) -> None:
        if (compilation := context.current()) is None or error is not None:
            return
        compilation.in_multi_conv = False
        count = call_count(_CONVOLUTION) - self._convolutions_before
        if not count:
            raise create_error("Unexpected end_multi_conv: the MultiConv holds no convolution.")
        for name, values in self._settings.items():
            if len(values) not in (0, 1, count):
                raise create_error(
                    f"MultiConv.{name} has {len(values)} values for {count} convolutions. "
                    "Give one value, or one for each."
                )


class NameScope:
    """A context that names its operators in the SDK's profiles."""

    __module__ = "poptorch"

    def __init__(self, name: str) -> None:
        require(isinstance(name, str), "Parameter to NameScope must be a string")
        self.name = name

    def __enter__(self) -> None:
        context.note_hint("NameScope", self.name)

    def __exit__(self, *_: object) -> None:
        pass
