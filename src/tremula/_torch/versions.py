"""What differs between releases of PyTorch."""

import contextlib
import inspect
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.torch_version import TorchVersion

OLDEST, NEWEST = (2, 11), (2, 14)
RELEASE = tuple(map(int, TorchVersion(torch.__version__).split(".")[:2]))
_moved: list[str] = []
_abandoned: list[object] = []


def untested() -> str | None:
    """What to say about a release that the tests have not seen."""
    if OLDEST <= RELEASE <= NEWEST:
        return None
    oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST))
    return (
        f"Tremula supports PyTorch {oldest} to {newest}, and this is {torch.__version__}. If its "
        "compiler has changed, models run uncompiled. If anything else fails, upgrade Tremula, "
        f"or install 'torch=={newest}.*'."
    )


def warn_if_untested() -> None:
    if message := untested():
        warnings.warn(message, stacklevel=2)


def for_compiled_code(name: str) -> Any:
    """``torch.<name>``. If it has moved, importing goes on, and compiling fails instead."""
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        _moved.append(f"torch.{name}")
        return None


def abandon_capture(graph: torch.cuda.CUDAGraph, device: int, pool: Any) -> None:
    """After a failed capture, stop allocating from the graph's pool, and free that."""
    if RELEASE < (2, 14):  # Since then, ``reset`` does this.
        with contextlib.suppress(RuntimeError):  # The capture got far enough to end it.
            torch._C._cuda_endAllocateToPool(device, pool)
            torch._C._cuda_releasePool(device, pool)
            _abandoned.append(graph)  # The allocator of pinned memory still points to it.
    graph.reset()


def accepted(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Those of ``options`` that ``function`` has in this release."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Inside, Inductor means what the newest release's does."""
    if _moved:
        raise RuntimeError(f"PyTorch {torch.__version__} has no {', '.join(_moved)}")
    with contextlib.ExitStack() as patches:
        if RELEASE < (2, 14):
            patches.enter_context(_rounding_casts())
            patches.enter_context(_lists_of_one())
        yield


def _lists_of_one() -> contextlib.AbstractContextManager[object]:
    """Older C++ wrappers take an operator's list of one tensor for a tensor, and crash."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    name = "generate_fallback_kernel_with_runtime_lookup_python"
    original = getattr(CppWrapperCpu, name)

    def generate(
        wrapper: Any, buffer: str, kernel: str, op: Any, args: Any, outputs: Any, *rest: Any
    ) -> None:
        listed = any(isinstance(x.type, torch.ListType) for x in op._schema.returns)
        original(wrapper, buffer, kernel, op, args, [*outputs, None] if listed else outputs, *rest)

    return mock.patch.object(CppWrapperCpu, name, generate)


@contextlib.contextmanager
def _rounding_casts() -> Iterator[None]:
    """Keeps ``x.half().float()``, without which stochastic rounding is rounding to nearest.

    Older releases drop it in three places, in spite of ``emulate_precision_casts``.
    """
    from torch._inductor import lowering
    from torch._inductor.codegen.cpp import CppKernel
    from torch._inductor.fx_passes import joint_graph
    from torch._inductor.virtualized import ops

    cast = torch.ops.prims.convert_element_type.default
    lower = lowering.lowerings[cast]

    def lower_and_round(x: Any, dtype: torch.dtype) -> Any:
        source = x.get_dtype()
        if dtype not in (torch.half, torch.bfloat16) or source == dtype or source.is_complex:
            return lower(x, dtype)

        def rounded(element: Any) -> Any:  # Triton would otherwise keep it in float32.
            narrow = ops.to_dtype(element, dtype, src_dtype=source, use_compute_types=False)
            return ops.to_dtype(narrow, dtype)

        return lowering.make_pointwise(rounded, override_return_dtype=dtype)(x)

    patterns, key = joint_graph.patterns.patterns, ("call_function", cast)
    kept = [p for p in patterns[key] if getattr(p, "handler", 0) != joint_graph.pointless_convert]
    with (
        mock.patch.dict(patterns, {key: kept}),
        mock.patch.dict(lowering.lowerings, {cast: lower_and_round}),
        mock.patch.object(CppKernel, "cache_dtype_convert"),
    ):
        yield
