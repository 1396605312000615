"""A kernel is not trusted until it has agreed with PyTorch's operators, on this GPU."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula._torch.cuda import uses_tf32
from tremula.toolchain import warn_once


def takes_triton(x: Tensor) -> bool:
    return x.is_cuda


class Checked:
    """Fills ``results`` by ``kernel(results, *operands)``, or else from ``formula(*operands)``.

    Triton compiles for the operands' types and strides, so each form of them has its own check.
    """

    def __init__(
        self, name: str, kernel: Callable[..., None], formula: Callable[..., Sequence[Tensor]]
    ) -> None:
        self._name, self._kernel, self._formula = name, kernel, formula
        self.verdicts: dict[Hashable, bool] = {}

    def __call__(self, results: Sequence[Tensor], *operands: Any) -> None:
        device = results[0].device
        form = (uses_tf32(), *map(_form, operands))
        with torch.cuda.device(device if device.type == "cuda" else -1):  # Triton's is the current.
            if self.verdicts.get(form):
                return self._kernel(results, *operands)
            exact = self._formula(*operands)
            # A check reads values, which cannot be done while a graph is being recorded.
            recording = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if (
                form in self.verdicts
                or recording
                or not self._passes(form, results, operands, exact)
            ):
                for result, x in zip(results, exact, strict=True):
                    result.copy_(x)

    def _passes(
        self, form: Hashable, results: Sequence[Tensor], operands: Any, exact: Sequence[Tensor]
    ) -> bool:
        if not all(x.isfinite().all() for x in exact) or not any(x.any() for x in exact):
            return False  # These values would prove nothing.
        tolerance = 3e-2 if uses_tf32() or operands[0].element_size() < 4 else 1e-3
        noise = 1e-4 * _norm(operands[0], math.inf)
        try:
            self._kernel(results, *operands)
            pairs = zip(results, exact, strict=True)
            agrees = all(_is_close(x, y, tolerance, noise) for x, y in pairs)
            fault = None if agrees else "disagrees with PyTorch's operators"
        except Exception as error:  # Such as no Triton, or too little shared memory.
            fault = f"cannot run ({type(error).__name__}: {str(error).strip()[:200]})"
        self.verdicts[form] = fault is None
        if fault:
            cause = f"The kernel row {self._name!r} {fault} on {results[0].device}."
            warn_once(cause, "PyTorch's own operators run in its place. Please report this.")
        return fault is None


def _form(x: Any) -> Hashable:
    return (x.device, x.dtype, x.shape, x.stride()) if isinstance(x, Tensor) else x


def _norm(x: Tensor, order: float) -> float:
    return torch.linalg.vector_norm(x, order, dtype=torch.float32).item() if x.numel() else 0.0


def _is_close(found: Tensor, exact: Tensor, tolerance: float, noise: float) -> bool:
    """The sum of errors counts too, or one large value could hide faults in many small ones."""
    if all(_norm(x, math.inf) <= noise for x in (found, exact)):  # Zero, but for rounding.
        return True
    error = found - exact.to(found.dtype)
    return all(_norm(error, order) <= tolerance * _norm(exact, order) for order in (1, math.inf))
