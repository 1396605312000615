"""Cross-entropy, alone or together with the output layer. Ignored rows cost nothing.

A row's *slopes* are the gradient of its loss with respect to its logits. The gradient that
comes back to the loss scales whole rows, so it is applied to the thin side of each product.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tremula.kernels.library import Library, kernel_operator
from tremula.kernels.products import multiply_into

LIBRARY = Library("cross_entropy.cpp")

_BUFFER = 2**26
"""The logits that may exist at once, unless that leaves a chunk too few rows."""
_CHUNK_ROWS = 512
"""Each chunk reads and packs the whole weight, which costs as much as some 30 rows do."""
_WIDENED = 2**21
"""The logits of a narrower type that are made float32 at a time."""


def _run(
    logits: Tensor, labels: Tensor, ignored: int, scales: Tensor | None, slopes: Tensor | None
) -> Tensor:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    losses = logits.new_empty(len(logits))
    LIBRARY.cross_entropy(
        *(*logits.shape, logits, logits.stride(0), labels.contiguous(), ignored),
        *(None if scales is None else scales.contiguous(), losses, slopes),
    )
    return losses


@kernel_operator("(Tensor logits, Tensor labels, int ignored) -> Tensor")
def cross_entropy(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    return _run(logits, labels, ignored, None, None)


@kernel_operator("(Tensor gradient, Tensor logits, Tensor labels, int ignored) -> Tensor")
def cross_entropy_backward(
    gradient: Tensor, logits: Tensor, labels: Tensor, ignored: int
) -> Tensor:
    slopes = logits.new_empty(logits.shape)
    _run(logits, labels, ignored, gradient, slopes)
    return slopes


class CrossEntropy(torch.autograd.Function):
    """Each row's loss, from ``logits[rows, classes]``."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
        context.save_for_backward(logits, labels)
        context.ignored = ignored
        return cross_entropy(logits, labels, ignored)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return cross_entropy_backward(gradient, *context.saved_tensors, context.ignored), None, None


def _multiply(result: Tensor, left: Tensor, right: Tensor, addend: Tensor | None = None) -> Tensor:
    if not result.is_contiguous():
        return _multiply(result.T, right.T, left.T, None if addend is None else addend.T).T
    if result.dtype == torch.float32:
        return multiply_into(result, left, right, addend)
    if addend is None:
        return torch.mm(left, right, out=result)
    return torch.addmm(addend, left, right, out=result)


def _live(labels: Tensor, ignored: int) -> Tensor:
    return (labels != ignored).nonzero().squeeze(1)


def _to_slopes(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    """Overwrites the logits by their slopes, and returns the losses."""
    if logits.dtype == torch.float32:
        return _run(logits, labels, ignored, None, logits)
    rows = max(_WIDENED // logits.shape[1], torch.get_num_threads())
    losses = []
    for part, own in zip(logits.split(rows), labels.split(rows), strict=True):
        wide = part.float()
        losses.append(_to_slopes(wide, own, ignored))
        part.copy_(wide)
    return torch.cat(losses)


def _gradients(x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    """Room for those of the input, the weight and the bias. An unwanted one is empty."""
    width, classes = weight.shape
    transposed = weight.stride(0) < weight.stride(1)
    of_weight = [classes, width] if transposed else [width, classes]
    shapes = zip((x.shape, of_weight, [classes]), wanted, strict=True)
    found = [x.new_empty(shape if want else [0]) for shape, want in shapes]
    return [found[0], found[1].t() if transposed else found[1], found[2]]


_OPERANDS = "Tensor x, Tensor weight, Tensor? bias, Tensor labels, int ignored"


@kernel_operator(f"({_OPERANDS}) -> (Tensor, Tensor)")
def output_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignored: int
) -> tuple[Tensor, Tensor]:
    """The losses of ``x @ weight + bias``, and a buffer that starts with the live rows' slopes."""
    losses = x.new_zeros(len(x), dtype=torch.float32)
    slopes = x.new_empty((len(x), weight.shape[1]))
    if not x.is_meta and len(live := _live(labels, ignored)):
        logits = _multiply(slopes[: len(live)], x.index_select(0, live), weight, bias)
        losses[live] = _to_slopes(logits, labels[live], ignored)
    return losses, slopes


@kernel_operator(
    "(Tensor gradient, Tensor slopes, Tensor x, Tensor weight, Tensor labels, int ignored, "
    "bool[] wanted) -> (Tensor, Tensor, Tensor)"
)
def output_loss_backward(
    gradient: Tensor,
    slopes: Tensor,
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignored: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    of_x, of_weight, of_bias = found = _gradients(x, weight, wanted)
    if x.is_meta:
        return tuple(found)
    live = _live(labels, ignored)
    rows, slopes, scales = x.index_select(0, live), slopes[: len(live)], gradient[live, None]
    if wanted[1]:
        _multiply(of_weight, (rows * scales).to(x.dtype).T, slopes)
    if wanted[2]:
        torch.mv(slopes.T, scales[:, 0].to(x.dtype), out=of_bias.zero_())
    if wanted[0]:
        of_x.zero_().index_copy_(0, live, _multiply(rows, slopes, weight.T).mul_(scales))
    return tuple(found)


def _chunk_rows(classes: int) -> int:
    return max(_BUFFER // classes, _CHUNK_ROWS)


@kernel_operator(f"({_OPERANDS}, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)")
def output_loss_in_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignored: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    """The losses, and the gradients of their sum."""
    losses = x.new_zeros(len(x), dtype=torch.float32)
    of_x, of_weight, of_bias = found = _gradients(x, weight, wanted)
    if x.is_meta:
        return losses, *found
    of_x.zero_(), of_bias.zero_()
    live, classes = _live(labels, ignored), weight.shape[1]
    chunks = live.tensor_split(max(-(-len(live) // _chunk_rows(classes)), 1))
    buffer = x.new_empty((len(chunks[0]), classes))
    for number, chunk in enumerate(chunks):
        rows = x.index_select(0, chunk)
        slopes = _multiply(buffer[: len(chunk)], rows, weight, bias)
        losses[chunk] = _to_slopes(slopes, labels[chunk], ignored)
        if wanted[1]:
            _multiply(of_weight, rows.T, slopes, of_weight if number else None)
        if wanted[2]:
            of_bias += slopes.sum(0)
        if wanted[0]:
            of_x.index_copy_(0, chunk, _multiply(rows, slopes, weight.T))
    return losses, *found


def _only(wanted: Sequence[bool], gradients: Sequence[Tensor]) -> list[Tensor | None]:
    return [x if want else None for want, x in zip(wanted, gradients, strict=True)]


class _KeepingSlopes(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignored: int
    ) -> Tensor:
        losses, slopes = output_loss(x, weight, bias, labels, ignored)
        context.save_for_backward(slopes, x, weight, labels)
        context.ignored = ignored
        return losses

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = context.needs_input_grad[:3]
        found = output_loss_backward(gradient, *context.saved_tensors, context.ignored, wanted)
        return *_only(wanted, found), None, None


class _InChunks(torch.autograd.Function):
    """The weight's and the bias's gradients are right only if all losses get the same one."""

    @staticmethod
    def forward(context: Any, *operands: Any) -> Tensor:
        losses, *gradients = output_loss_in_chunks(*operands, context.needs_input_grad[:3])
        context.save_for_backward(*gradients)
        return losses

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = _only(context.needs_input_grad[:3], context.saved_tensors)
        pairs = zip(found, (gradient[:, None], gradient[0], gradient[0]), strict=True)
        return *(x if x is None else (x * scale).to(x.dtype) for x, scale in pairs), None, None


def output_losses(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignored: int, summed: bool
) -> Tensor:
    """Each row's loss. ``summed`` promises that only the plain sum of them is used.

    Both ways multiply three times. Chunks save memory, but the weight's gradient is then made
    before its scale is known, and takes a further pass.
    """
    trained = weight.requires_grad or (bias is not None and bias.requires_grad)
    # A narrow type would round the weight's gradient after each chunk.
    large = len(x) > _chunk_rows(weight.shape[1]) and x.dtype == torch.float32
    function = _InChunks if len(x) and (not trained or (summed and large)) else _KeepingSlopes
    return function.apply(x, weight, bias, labels, ignored)
