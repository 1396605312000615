"""The CTC loss with static shapes.

ATen's operator returns a table whose shape depends on the longest target. Ours calls the same
kernels, and returns the gradient instead of the table.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tremula._torch.functional import ctc_kernels
from tremula.graph import at_least_float
from tremula.ops.primitives import define, primitives

_REDUCTIONS = ("none", "mean", "sum")


def _shapes(log_probs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return log_probs.new_empty(log_probs.shape[1]), log_probs.new_empty(log_probs.shape)


# Returns each sequence's loss, and its gradient with respect to `log_probs`.
define(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
    "int blank, bool zero_infinity) -> (Tensor, Tensor)",
    _shapes,
    ctc_kernels,
    tags=(torch.Tag.cudagraph_unsafe,),
)
CTC_LOSS = primitives.ctc_loss


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *operands: Any) -> Tensor:
        losses, gradient = CTC_LOSS(*operands)
        context.save_for_backward(gradient)
        return losses

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.saved_tensors[0] * gradient[:, None], *itertools.repeat(None, 5)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """``torch.nn.functional.ctc_loss``, or ``torch.ctc_loss``, which numbers the reductions."""
    reduction = _REDUCTIONS[reduction] if isinstance(reduction, int) else reduction
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{reduction} is not a valid value for reduction")
    scores = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    scores = scores.to(at_least_float(scores.dtype))
    _, batch, classes = scores.shape
    steps, counts = (torch.as_tensor(x).long().flatten() for x in (input_lengths, target_lengths))
    if targets.dim() == 1:  # All targets, end to end.
        positions = (counts.cumsum(0) - counts)[:, None] + torch.arange(len(targets))
        targets = targets[positions.clamp(0, len(targets) - 1)]
    if not len(steps) == len(counts) == len(targets) == batch or not 0 <= blank < classes:
        raise RuntimeError(
            f"ctc_loss needs a target and both lengths for each of {batch} sequences, and a blank "
            f"among its {classes} classes."
        )
    losses = _Loss.apply(scores, targets.long(), steps, counts, blank, zero_infinity)
    if zero_infinity:
        losses = torch.where(losses.isinf(), 0, losses)
    if reduction == "mean":
        losses = (losses / counts.clamp(min=1)).mean()
    elif reduction == "sum" or log_probs.dim() == 2:
        losses = losses.sum()
    return losses.to(log_probs.dtype)
