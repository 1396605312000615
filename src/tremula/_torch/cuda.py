"""PyTorch's settings and state for CUDA."""

import contextlib
from collections.abc import Iterator

import torch


def uses_tf32() -> bool:
    """Whether the program lets float32 products round their operands to 10 bits."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextlib.contextmanager
def convolutions_as_products() -> Iterator[None]:
    """float32 is float32: convolutions use TF32 only if products do, unlike PyTorch's default."""
    try:
        lowered = torch.backends.cudnn.allow_tf32 and not uses_tf32()
    except RuntimeError:  # The program has set cuDNN's precision itself, by the newer switches.
        lowered = False
    if lowered:
        torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        if lowered:
            torch.backends.cudnn.allow_tf32 = True
