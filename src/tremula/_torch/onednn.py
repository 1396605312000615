"""PyTorch's oneDNN operators, which take packed weights and can apply what follows them."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch


def _operator(name: str, overload: str = "default") -> Any:
    return getattr(getattr(torch.ops.mkldnn, name, None), overload, None)


PACK_CONVOLUTION = _operator("_reorder_convolution_weight")
CONVOLUTION = _operator("_convolution_pointwise")
CONVOLUTION_AND_SUM = _operator("_convolution_pointwise", "binary")
PACK_LINEAR = _operator("_reorder_linear_weight")
LINEAR = _operator("_linear_pointwise")


if CONVOLUTION_AND_SUM is not None:  # Inductor adds this operator after tracing; we, before.

    @torch.library.register_fake(CONVOLUTION_AND_SUM)
    def _(x: torch.Tensor, other: torch.Tensor, *_: Any) -> torch.Tensor:
        return torch.empty_like(other, memory_format=torch.channels_last)


@contextlib.contextmanager
def weights_as_arguments() -> Iterator[None]:
    """Inductor's own rule for ``LINEAR`` insists on a weight that is compiled in."""
    from torch._inductor import ir, lowering, mkldnn_ir

    def lower(*arguments: Any) -> Any:
        result = mkldnn_ir.LinearUnary.create(*arguments)
        return result if isinstance(result, ir.TensorBox) else ir.TensorBox.create(result)

    original, lowering.lowerings[LINEAR] = lowering.lowerings.get(LINEAR, lower), lower
    try:
        yield
    finally:
        lowering.lowerings[LINEAR] = original


@functools.cache
def _processor() -> dict[str, Any]:
    return dict(torch.cpu.get_capabilities())


def is_available() -> bool:
    return torch.backends.mkldnn.is_available() and _processor().get("architecture") == "x86_64"


def multiplies_faster(packed: bool) -> bool:
    """Than MKL, which uses AVX-512 on Intel's processors only, and packs in every call."""
    if not (is_available() and _processor().get("avx512_f")):
        return False
    return packed or "AMD" in _processor().get("cpu_name", "")
