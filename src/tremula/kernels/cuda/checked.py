"""A kernel is not trusted until it has agreed with PyTorch's operators, on this GPU."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.cuda import is_current_stream_capturing

from tremula._torch.cuda import uses_tf32
from tremula.toolchain import warn_once

_NOISE = 1e-4
"""A result that is zero but for rounding, as the gradient of a softmax of one score is."""


def takes_triton(x: Tensor) -> bool:
    return x.is_cuda


@dataclass
class Checked:
    """Fills ``results`` by ``kernel(results, *operands)``, or else from ``formula(*operands)``.

    Triton compiles for the operands' types and strides, so each form of them has its own check.
    That uses random values, since a program's first may overflow, or be too plain to show a fault.
    """

    name: str
    kernel: Callable[..., None]
    formula: Callable[..., Sequence[Tensor]]
    prepare: Callable[..., None]
    """Changes random operands, in place, into ones that make sense together."""
    verdicts: dict[Hashable, bool] = field(default_factory=dict)

    def __call__(self, results: Sequence[Tensor], *operands: Any) -> None:
        form, on_gpu = (uses_tf32(), *map(_form, operands)), results[0].is_cuda
        with torch.cuda.device(results[0].device if on_gpu else -1):  # Triton uses the current one.
            # A check reads values, which cannot be done while a graph is being recorded.
            if form not in self.verdicts and not (on_gpu and is_current_stream_capturing()):
                self.verdicts[form] = self._passes([*map(torch.zeros_like, results)], operands)
            if self.verdicts.get(form):
                return self.kernel(results, *operands)
            for result, x in zip(results, self.formula(*operands), strict=True):
                result.copy_(x)

    def _passes(self, results: Sequence[Tensor], operands: Sequence[Any]) -> bool:
        generator = torch.Generator(results[0].device).manual_seed(0)
        operands = [_random_like(x, generator) if isinstance(x, Tensor) else x for x in operands]
        self.prepare(*operands)
        tolerance = 3e-2 if uses_tf32() or operands[0].element_size() < 4 else 1e-3
        try:
            self.kernel(results, *operands)
            pairs = zip(results, self.formula(*operands), strict=True)
            if all(_is_close(found, exact, tolerance) for found, exact in pairs):
                return True
            fault = "disagrees with PyTorch's operators"
        except Exception as error:  # Such as no Triton, or too little shared memory.
            fault = f"cannot run ({type(error).__name__}: {str(error).strip()[:200]})"
        cause = f"The kernel row {self.name!r} {fault} on {results[0].device}."
        warn_once(cause, "PyTorch's own operators run in its place. Please report this.")
        return False


def _form(x: Any) -> Hashable:
    return (x.device, x.dtype, x.shape, x.stride()) if isinstance(x, Tensor) else x


def _random_like(x: Tensor, generator: torch.Generator) -> Tensor:
    """With the same strides, even where they overlap."""
    memory = x.new_empty(
        1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    )
    if x.is_floating_point():
        memory.normal_(0, 0.5, generator=generator)
    else:
        memory.random_(2 if x.dtype == torch.bool else 2**32, generator=generator)
    return memory.as_strided(x.shape, x.stride())


def _norm(x: Tensor, order: float) -> float:
    return torch.linalg.vector_norm(x, order, dtype=torch.float32).item() if x.numel() else 0.0


def _is_close(found: Tensor, exact: Tensor, tolerance: float) -> bool:
    """The sum of errors counts too, or one large value could hide faults in many small ones."""
    if all(_norm(x, math.inf) <= _NOISE for x in (found, exact)):
        return True
    error = found - exact.to(found.dtype)
    return all(_norm(error, order) <= tolerance * _norm(exact, order) for order in (1, math.inf))
