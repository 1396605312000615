"""Accepts what the SDK's PyTorch 2.0 did, and later versions refuse."""

import functools
import warnings
from typing import Any

_MASKED = ("masked_fill_.Scalar", "masked_fill_.Tensor", "masked_scatter_", "masked_select")


def allow_data_source(samplers: Any) -> None:
    """A sampler may call ``super().__init__(data_source)``, which never did anything."""

    def __init__(self: Any, data_source: Any = None) -> None:
        pass

    samplers.Sampler.__init__ = __init__


@functools.cache  # It keeps the library, without which the kernels would go.
def allow_byte_masks(torch: Any) -> Any:
    """A mask on the host may be ``uint8``. Captured code takes one anyway.

    The kernels are wrapped, not the methods, so that ``x[mask] = 0`` and gradients work too.
    """

    def convert(kernel: Any, keys: Any, x: Any, mask: Any, *rest: Any) -> Any:
        return kernel.call_boxed(keys, x, mask.bool() if mask.dtype == torch.uint8 else mask, *rest)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _MASKED:
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(convert, kernel), "CPU", with_keyset=True)
    return library
