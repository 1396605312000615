"""What capture needs to know about the insides of ``torch.nn`` and ``torch.distributions``."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

NORMALISATIONS = nn.modules.batchnorm._NormBase
DROPOUTS = nn.modules.dropout._DropoutNd
MASK_IS_LEFT_ALIGNED = torch._nested_tensor_from_mask_left_aligned
"""Asked by ``nn.TransformerEncoder``, to choose a path with data-dependent shapes."""
GROUPED_MM = torch._grouped_mm
ASSERTIONS = (torch._assert, torch._assert_async)
CHECK_ALL = torch._check_tensor_all_with.__code__

_OPTIONAL_READS = (
    nn.modules.transformer._detect_is_causal_mask.__code__,
    nn.functional.gaussian_nll_loss.__code__,
)


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def reads_value_needlessly() -> bool:
    """Whether PyTorch itself is testing a tensor, for a short cut or a check that it can skip."""
    return any(frame.f_code in _OPTIONAL_READS for frame in callers())


def called_by_recurrent_layers() -> bool:
    files = (nn.modules.rnn.__file__, nn.utils.rnn.__file__)
    return any(frame.f_code.co_filename in files for frame in callers())


def total_length_is_given() -> bool:
    """In the present call of ``pad_packed_sequence``, which does not tell its operator."""
    code = nn.utils.rnn.pad_packed_sequence.__code__
    return any(f.f_code is code and f.f_locals["total_length"] is not None for f in callers())


def operator_name(function: Any) -> str | None:
    """Such as ``"aten::add"``, for anything in ``torch.ops``."""
    return getattr(getattr(function, "overloadpacket", function), "_qualified_op_name", None)


@functools.cache
def divert_while_tracing(name: str, function: Callable[..., Any]) -> torch.library.Library:
    """Under a dispatch mode, and only there, the operator ``name`` is ``function``.

    The operator need not exist yet. The cache keeps the registration alive.
    """
    library = torch.library.Library(name.partition("::")[0], "IMPL")
    library.impl(name, function, "PythonTLSSnapshot")
    return library


@contextlib.contextmanager
def replaced(owner: object, attributes: Mapping[str, Any]) -> Iterator[None]:
    table = vars(owner)
    originals = {name: table[name] for name in attributes if name in table}
    table.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - originals.keys():
            del table[name]
        table.update(originals)


def checkpoints_as(
    region: Callable[[], contextlib.AbstractContextManager[None]], when: Callable[[], bool]
) -> contextlib.AbstractContextManager[None]:
    """``torch.utils.checkpoint`` just runs its function in ``region()``, in the threads where
    ``when()`` holds. Programs import it by name, so its insides are what can be replaced."""
    module: Any = torch.utils.checkpoint
    hook, function = module._checkpoint_hook, module.CheckpointFunction

    def reentrant(run: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if not when():
            return function.apply(run, preserve_rng_state, *args)
        module.check_backward_validity(args)
        attached = any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
        with region(), torch.set_grad_enabled(attached and torch.is_grad_enabled()):
            return run(*args)

    insides = {
        "_checkpoint_hook": lambda frame: region() if when() else hook(frame),
        "CheckpointFunction": SimpleNamespace(apply=reentrant),
    }
    return replaced(module, insides)


def backward_hooks(layer: nn.Module) -> tuple[list[Any], list[Any], list[Any]]:
    """The pre-hooks, the full hooks, and the deprecated ones."""
    if isinstance(layer, torch.jit.ScriptModule):
        return [], [], []
    full, deprecated = layer._get_backward_hooks()
    return layer._get_backward_pre_hooks(), full, deprecated


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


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
