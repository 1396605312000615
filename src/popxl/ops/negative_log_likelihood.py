"""The negative log likelihood of labels, for classes along the last axis."""

from typing import Literal

import torch
import torch.nn.functional as F

from popart._internal.types import conformed
from popxl import dtypes
from popxl.ops.elementwise import scaled
from popxl.ops.utils import add_op, choice, emit, results_of
from popxl.tensor import Tensor, constant

REDUCTION_TYPE = Literal["mean", "sum", "none"]
_EPSILON, _NO_LABEL = 1e-7, -(2**62)


class _Labels:
    def __init__(self, labels: Tensor, ignore_index: int | None, reduction: str) -> None:
        self._reduction = choice("reduction", reduction, {n: n for n in ("mean", "sum", "none")})
        self._ignored = _NO_LABEL
        if ignore_index is not None:  # As the labels' own type has it.
            self._ignored = int(conformed(torch.tensor(ignore_index), labels.dtype._pb_dtype))

    def picked(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if labels.is_floating_point() or labels.numel() != scores.shape[:-1].numel():
            raise ValueError("it needs one integer label for each row of classes")
        rows, flat = scores.reshape(-1, scores.shape[-1]), labels.long().flatten()
        return -F.nll_loss(rows, flat, ignore_index=self._ignored, reduction="none").view(
            labels.shape
        )

    def weights(self, labels: torch.Tensor) -> torch.Tensor:
        """What each label counts for."""
        counted = (labels.long() != self._ignored).float()
        return counted / counted.sum().clamp(min=1) if self._reduction == "mean" else counted

    def loss(self, logarithms: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        losses = -logarithms * self.weights(labels)
        return losses if self._reduction == "none" else losses.sum()


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
    log_prob: bool = False,
) -> Tensor:
    """``-log(probs[label])``. A probability counts as at least 1e-7."""
    own = _Labels(labels, ignore_index, reduction)

    def function(scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        picked = own.picked(scores, targets).float()
        if not log_prob:  # A small probability keeps its gradient.
            picked = (picked + (picked.clamp(min=_EPSILON) - picked).detach()).log()
        return own.loss(picked, targets)

    return emit("Nll", function, {"probs": probs, "labels": labels})


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
) -> tuple[Tensor, Tensor]:
    """The loss, and ``loss_grad`` times its gradient for the logits whose softmax is ``probs``."""
    own = _Labels(labels, ignore_index, reduction)

    def function(p: torch.Tensor, targets: torch.Tensor, seed: torch.Tensor) -> list[torch.Tensor]:
        loss = own.loss((own.picked(p, targets).float() + _EPSILON).log(), targets)
        column = (*p.shape[:-1], 1)
        hot = targets.long().reshape(column) == torch.arange(p.shape[-1])
        weights = scaled(own.weights(targets), seed).reshape(column)
        return [loss, (p - hot.to(p.dtype)) * weights.to(p.dtype)]

    seed = loss_grad if isinstance(loss_grad, Tensor) else constant(loss_grad, dtypes.float32)
    inputs = {"probs": probs, "labels": labels, "loss_grad": seed}
    op = add_op("NlllWithSoftmaxGradDirect", function, inputs, [probs.dtype] * 2, ["loss", "dx"])
    loss, gradient = results_of(op)
    return loss, gradient
