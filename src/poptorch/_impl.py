"""The SDK's private names that libraries built on it use, and ``torch.ops.poptorch``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch import ops
from poptorch._errors import create_error as createPoptorchError
from poptorch._executor.user_model import is_wrapped as isWrapped
from poptorch._executor.user_model import resume_wrapping as rewrapModelIfNecessary
from poptorch._executor.user_model import suspend_wrapping as unwrapModelIfNecessary
from poptorch._ops.host import FLOAT_FORMATS
from poptorch.enums import OverlapMode
from poptorch.ops import isRunningOnIpu

__all__ = [
    "createPoptorchError",
    "internal_cast",
    "isDispatchTracing",
    "isRunningOnIpu",
    "isWrapped",
    "rewrapModelIfNecessary",
    "unwrapModelIfNecessary",
]

isDispatchTracing = isRunningOnIpu
_CAST_TYPES = {"FLOAT": torch.float32, "FLOAT16": torch.float16}


def _restoreWrapperIfNecessary(obj: Any) -> Any:
    """Models and tensors that the SDK pickled name this function."""
    return obj


def internal_cast(tensor: Tensor, dtype: torch.dtype | str) -> Tensor:
    target = _CAST_TYPES.get(dtype) if isinstance(dtype, str) else dtype
    if target not in _CAST_TYPES.values():
        raise ValueError("Invalid poptorch.cast target type. Expecting torch.float or torch.half")
    return tensor.to(target)


def _print(x: Tensor, title: str, gradient: int, *settings: Any) -> Tensor:
    *limits, notation, separator, opening, closing = settings
    rest: list[Any] = [*limits, FLOAT_FORMATS[notation], separator, opening, closing]
    return ops.ipu_print_tensor(x, title, bool(gradient), *rest)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "internal_cast(Tensor self, str dtype) -> Tensor": internal_cast,
    "nop(Tensor self) -> Tensor": ops.nop,
    "recomputation_checkpoint(Tensor self) -> Tensor": ops.recomputationCheckpoint,
    "set_available_memory(Tensor t, float mem) -> Tensor": ops.set_available_memory,
    "identity_loss(Tensor x, int reduction) -> Tensor": lambda x, reduction: ops.identity_loss(
        x, ("sum", "mean", "none")[reduction]
    ),
    "set_overlap_for_input(Tensor t, str mode) -> Tensor": lambda x, mode: (
        ops.set_overlap_for_input(x, OverlapMode(mode))
    ),
    "set_overlap_for_output(Tensor t, str mode) -> Tensor": lambda x, mode: (
        ops.set_overlap_for_output(x, OverlapMode(mode))
    ),
    "dynamic_slice(Tensor self, int dim, Tensor start, int size, int step) -> Tensor": (
        ops.dynamic_slice
    ),
    "dynamic_update(Tensor self, Tensor src, int dim, Tensor start, int size) -> Tensor": (
        ops.dynamic_update
    ),
    "ipu_print_tensor(Tensor self, str title, int print_gradient, int summarize_threshold, "
    "int edge_items, int max_line_width, int digits, int float_format, str separator, "
    "str open_bracket, str close_bracket) -> Tensor": _print,
    # Hints: they label operators in the SDK's profiles.
    "push_name_scope(str name) -> ()": lambda name: None,
    "pop_name_scope() -> ()": lambda: None,
    "set_attribute(str attribute, str key, str value) -> ()": lambda *_: None,
    "clear_attribute(str attribute, str key) -> ()": lambda *_: None,
}

_library = torch.library.Library("poptorch", "DEF")
for _schema, _function in _OPERATORS.items():
    _library.impl(_library.define(_schema), _function, "CompositeImplicitAutograd")
