"""What capture needs to know about the insides of ``torch.nn`` and ``torch.distributions``."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

NORMALISATIONS = nn.modules.batchnorm._NormBase
MASK_IS_LEFT_ALIGNED = torch._nested_tensor_from_mask_left_aligned
"""Asked by ``nn.TransformerEncoder``, to choose a path with data-dependent shapes."""

_OPTIONAL_READS = (
    nn.modules.transformer._detect_is_causal_mask.__code__,
    nn.functional.gaussian_nll_loss.__code__,
)


def reads_value_needlessly() -> bool:
    """Whether PyTorch itself is testing a tensor, for a short cut or a check that it can skip."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code not in _OPTIONAL_READS:
        frame = frame.f_back
    return frame is not None


def backward_hooks(layer: nn.Module) -> tuple[list[Any], list[Any], list[Any]]:
    """The pre-hooks, the full hooks, and the deprecated ones."""
    if isinstance(layer, torch.jit.ScriptModule):
        return [], [], []
    full, deprecated = layer._get_backward_hooks()
    return layer._get_backward_pre_hooks(), full, deprecated


def state_tables(layer: nn.Module) -> dict[str, dict[str, Any]]:
    """The dictionaries that hold a module's own state."""
    return {"Buffer": layer._buffers, "Parameter": layer._parameters}


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make a tensor subclass's instance pass ``isinstance(tensor, nn.Parameter)``."""
    tensor._is_param = True


@contextlib.contextmanager
def without_compilers() -> Iterator[None]:
    """Scripted and compiled code runs operator by operator, with autograd watching."""
    scripted: Any = torch.jit._state._python_cu
    for function in scripted.get_functions():
        with contextlib.suppress(RuntimeError):  # It has no optimised plan to forget.
            function._debug_flush_compilation_cache()
    with torch.jit.optimized_execution(False), torch.compiler.set_stance("force_eager"):
        yield


@contextlib.contextmanager
def without_validation() -> Iterator[None]:
    """Distributions do not check their arguments, which would branch on values."""
    distribution = torch.distributions.Distribution
    validating = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(validating)
