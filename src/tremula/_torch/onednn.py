"""PyTorch's oneDNN convolutions, which take packed weights and can apply what follows them."""

import functools
from typing import Any

import torch
from torch import Tensor


def _operator(name: str, overload: str = "default") -> Any:
    return getattr(getattr(torch.ops.mkldnn, name, None), overload, None)


PACK_CONVOLUTION = _operator("_reorder_convolution_weight")
CONVOLUTION = _operator("_convolution_pointwise")
CONVOLUTION_AND_SUM = _operator("_convolution_pointwise", "binary")


if CONVOLUTION_AND_SUM is not None:  # Inductor adds these operators after tracing; we, before.

    @torch.library.register_fake(CONVOLUTION_AND_SUM)
    def _(x: Tensor, other: Tensor, *_: Any) -> Tensor:
        return torch.empty_like(other, memory_format=torch.channels_last)

    @torch.library.register_fake(PACK_CONVOLUTION)
    def _(weight: Tensor, *_: Any) -> Tensor:
        return weight.new_empty(weight.shape)


@functools.cache
def is_available() -> bool:
    architecture = torch.cpu.get_capabilities().get("architecture")
    return torch.backends.mkldnn.is_available() and architecture == "x86_64"
