"""Capture runs on the CPU. This keeps the meaning of code that names a GPU."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tremula._torch.tracing import map_tensors

_NAMES = (
    "acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm interpolate "
    "layer_norm log log10 log1p log2 log_softmax logsumexp norm normalize pdist pow reciprocal "
    "renorm rms_norm rsqrt sinh softmax softmin softplus sum tan __pow__ __rpow__ __rdiv__"
)
_IN_FLOAT32 = {
    getattr(space, name)
    for space in (torch, F, Tensor, torch.linalg)
    for name in (*_NAMES.split(), "vector_norm", "matrix_norm")
    if hasattr(space, name)
}
"""What CUDA's autocast widens, and the CPU's does not."""


def on_host(
    kind: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments, with the CPU in place of any device of this kind."""

    def moved(x: Any) -> Any:
        named = isinstance(x, str | torch.device) and str(x).partition(":")[0] == kind
        return torch.device("cpu") if named else x

    kwargs = {name: moved(x) if name == "device" else x for name, x in (kwargs or {}).items()}
    return tuple(map(moved, args)) if function is Tensor.to else args, kwargs


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.half, torch.bfloat16) else x


class _CudaSemantics(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.cuda:
            function, args, kwargs = Tensor.to, (args[0], "cpu"), {}
        args, kwargs = on_host("cuda", function, args, kwargs)
        if not torch.is_autocast_enabled("cuda"):
            return function(*args, **kwargs)
        if function in _IN_FLOAT32 and kwargs.get("out") is None:
            args, kwargs = map_tensors(_widened, (args, kwargs))
        with torch.autocast("cpu", torch.get_autocast_dtype("cuda"), cache_enabled=False):
            return function(*args, **kwargs)


def cuda_semantics() -> contextlib.AbstractContextManager[object]:
    """``"cuda"`` is the model's own device, and ``autocast("cuda")`` applies to its tensors."""
    return _CudaSemantics() if torch.cuda.is_available() else contextlib.nullcontext()
