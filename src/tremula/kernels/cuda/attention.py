"""``kernels/attention.py``'s two operators on a GPU, and their definitions in PyTorch's own."""

import math
from typing import Any

import torch
from torch import Tensor

from tremula.kernels.cuda.checked import Checked
from tremula.ops import random_bits

NAME = "CUDA attention from products"
DEEPEST = 128


def _in_triton(name: str) -> Any:
    def launch(*arguments: Any) -> None:
        from tremula.kernels.cuda import triton_attention

        getattr(triton_attention, name)(*arguments)

    return launch


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x.float().repeat_interleave(query.shape[2] // x.shape[2], 2)


def _weights(*operands: Any) -> tuple[Tensor, Tensor, Tensor | float]:
    """The softmax, its two statistics, and what dropout multiplies it by."""
    query, key, _, bias, visible, seeds, *settings = operands
    scale, causal, safe, fill, threshold, keeps_below, boost = settings
    scores = query.float() @ _for_each_head(key, query).mT * scale
    scores = scores if bias is None else scores + bias
    scores = scores if visible is None else scores.where(visible, fill)
    if causal:
        scores = scores.where(scores.new_ones(scores.shape[3:], dtype=torch.bool).tril(), -math.inf)
    top = scores.amax(4, keepdim=True)
    blind = top == -math.inf
    powers = (scores - top.masked_fill_(blind, 0)).exp()
    inverse = powers.sum(4, keepdim=True).reciprocal().masked_fill(blind, 0 if safe else math.nan)
    boosts: Tensor | float = 1.0
    if seeds is not None:
        kept = [
            (random_bits.uniform(x, scores.shape[1:]) < threshold) == keeps_below for x in seeds
        ]
        boosts = torch.stack(kept) * boost
    return powers * inverse, torch.cat([top, inverse], 4), boosts


def _forward(*operands: Any) -> tuple[Tensor, Tensor]:
    weights, statistics, boosts = _weights(*operands)
    return weights * boosts @ _for_each_head(operands[2], operands[0]), statistics


def _backward(
    gradient: Tensor, result: Tensor, _: Tensor, biased: bool, *operands: Any
) -> tuple[Tensor, ...]:
    query, key, value, _bias, visible, _seeds, scale = operands[:7]
    (weights, _, boosts), gradient = _weights(*operands), gradient.float()
    slopes = gradient @ _for_each_head(value, query).mT * boosts
    slopes = weights * (slopes - (gradient * result).sum(4, keepdim=True))
    slopes = slopes if visible is None else slopes.where(visible, 0)
    shared = slopes.mT @ query.float() * scale, (weights * boosts).mT @ gradient
    return (
        slopes @ _for_each_head(key, query) * scale,
        *(x.unflatten(2, (key.shape[2], -1)).sum(3) for x in shared),
        slopes if biased else slopes.new_empty(0),
    )


def _prepare_forward(*operands: Any) -> None:
    if (visible := operands[4]) is not None:
        visible.select(4, 0).fill_(True)  # A query that saw no key could give NaN.


def _prepare_backward(_: Tensor, result: Tensor, statistics: Tensor, __: bool, *rest: Any) -> None:
    _prepare_forward(*rest)
    for saved, x in zip((result, statistics), _forward(*rest), strict=True):
        saved.copy_(x)


FORWARD = Checked(NAME, _in_triton("forward"), _forward, _prepare_forward)
BACKWARD = Checked(NAME, _in_triton("backward"), _backward, _prepare_backward)
