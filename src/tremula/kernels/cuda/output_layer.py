"""The output layer with its cross-entropy. One buffer holds the logits, and then their slopes.

Unlike the CPU's kernel it multiplies ignored rows too, since a CUDA graph needs static shapes.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.kernels.cuda.checked import Checked
from tremula.kernels.library import kernel_operator

NAME = "CUDA output layer with cross-entropy"
_ALIGNMENT = 64
"""cuBLAS's quick kernels need aligned rows, and a vocabulary can have any size."""
_ROWS_AT_ONCE = 512


def _by_kernel(
    results: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignored: int,
    classes: int,
) -> None:
    from tremula.kernels.cuda.triton_losses import to_slopes

    losses, logits = results
    torch.mm(x, weight, out=logits) if bias is None else torch.addmm(bias, x, weight, out=logits)
    to_slopes(logits, labels, losses, ignored, classes)


def _by_formula(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignored: int, classes: int
) -> tuple[Tensor, Tensor]:
    logits, losses = F.linear(x, weight.T, bias), []
    for part, own in zip(logits.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE), strict=True):
        scores = part[:, :classes].float().log_softmax(1)
        losses.append(F.nll_loss(scores, own, ignore_index=ignored, reduction="none"))
        chosen = torch.arange(classes, device=x.device) == own[:, None]
        part[:, :classes] = (scores.exp() - chosen.float()).where(own[:, None] != ignored, 0)
    logits[:, classes:] = 0
    return torch.cat(losses), logits


def _prepare(x: Tensor, weight: Tensor, _: Any, labels: Tensor, ignored: int, classes: int) -> None:
    weight.mul_(4 / len(weight) ** 0.5)  # So that no one class has all of the probability.
    labels.remainder_(classes)[1::3] = ignored
    labels[0] = 1 if ignored == 0 else 0


CHECKED = Checked(NAME, _by_kernel, _by_formula, _prepare)


@kernel_operator(
    "(Tensor x, Tensor weight, Tensor? bias, Tensor labels, int ignored, int classes) "
    "-> (Tensor, Tensor)"
)
def padded_output_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *rest: int
) -> tuple[Tensor, Tensor]:
    """The losses of the first ``classes`` columns of ``x @ weight + bias``, and their slopes."""
    results = x.new_empty(len(x), dtype=torch.float32), x.new_empty((len(x), weight.shape[1]))
    if len(x) and not x.is_meta:
        CHECKED(results, x, weight, bias, labels.contiguous(), *rest)
    return results


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        losses, slopes = padded_output_loss(x, weight, *rest)
        context.save_for_backward(slopes, x, weight)
        return losses

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """A loss's gradient scales a whole row, so it goes on the thin side of each product."""
        (slopes, x, weight), scales = context.saved_tensors, gradient[:, None]
        of_x = of_weight = of_bias = None
        if context.needs_input_grad[0]:
            of_x = (slopes @ weight.T * scales).to(x.dtype)
        if context.needs_input_grad[1]:
            scaled = (x * scales).to(x.dtype)
            of_weight = (slopes.T @ scaled).T if weight.stride(0) == 1 else scaled.T @ slopes
        if context.needs_input_grad[2]:
            of_bias = (scales.T.to(x.dtype) @ slopes).squeeze(0)
        return of_x, of_weight, of_bias, None, None, None


def output_losses(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignored: int
) -> Tensor:
    """Each row's loss."""
    classes = weight.shape[1]
    if extra := -classes % _ALIGNMENT:
        transposed = weight.stride(0) == 1
        weight = F.pad(weight.T, (0, 0, 0, extra)).T if transposed else F.pad(weight, (0, extra))
        bias = None if bias is None else F.pad(bias, (0, extra))
    return _OutputLoss.apply(x, weight, bias, labels, ignored, classes)
