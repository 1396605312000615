"""The parts of a language model that PyTorch is slow at for one token.

Every step of decoding has a new shape, so it is interpreted, and no row can serve it.
"""

import math

import torch
from torch import Tensor

from tremula.kernels.eager import can_call
from tremula.kernels.library import Library, kernel_operator

LIBRARY = Library("decoding.cpp")
_LARGE_WEIGHT = 1 << 16


def can_take(first: Tensor, *others: Tensor | None) -> bool:
    """These kernels are for float32, and have no derivatives, so they need inference mode."""
    for x in (first, *others):
        if x is None or x.dtype != torch.float32 or not x.is_cpu:
            return False
    return torch.is_inference_mode_enabled() and can_call(LIBRARY, first)


def is_row_product(x: Tensor, weight: Tensor) -> bool:
    """Whether ``x @ weight`` is one row by a large matrix, which PyTorch is slow to read."""
    if weight.dim() != 2 or weight.numel() < _LARGE_WEIGHT or not weight.is_contiguous():
        return False
    return x.shape[-1:] == (x.numel(),) == weight.shape[:1] and can_take(x, weight)


@kernel_operator("(Tensor x, Tensor weight) -> Tensor")
def row_product(x: Tensor, weight: Tensor) -> Tensor:
    result = x.new_empty((*x.shape[:-1], weight.shape[1]))
    LIBRARY.row_product(*weight.shape, x.contiguous(), weight.contiguous(), result)
    return result


@kernel_operator("(Tensor x, Tensor skip, Tensor gains, float epsilon) -> (Tensor, Tensor)")
def skip_rms_norm(x: Tensor, skip: Tensor, gains: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The norm of ``x + skip`` over the last axis, and that sum. Nothing is broadcast."""
    shape = x.shape
    results = x.new_empty(shape), x.new_empty(shape)
    operands = x.contiguous(), skip.contiguous(), gains.contiguous()
    LIBRARY.skip_rms_norm(math.prod(shape[:-1]), shape[-1], epsilon, *operands, *results)
    return results


@kernel_operator(
    "(Tensor token, Tensor keys, Tensor values, Tensor? cos, Tensor? sin, bool interleaved, "
    "float scale) -> (Tensor, Tensor, Tensor)"
)
def decode(
    token: Tensor,
    keys: Tensor,
    values: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, ``[batch, 1, heads * width]``, and the caches with the token in them.

    The last axis of ``token`` has the queries, keys and values. A cache, which is not empty, is
    ``[batch, groups, length, width]``. The tables have the rotary angles for each position.
    """
    batch, groups, cached, width = shape = keys.shape
    heads = token.shape[-1] // width - 2 * groups
    fits = token.shape == (batch, 1, (heads + 2 * groups) * width) and values.shape == shape
    if not fits or heads < 1 or heads % groups:
        raise ValueError(f"a token of {list(token.shape)} does not fit caches of {list(shape)}")
    pairs = 0
    if cos is not None and sin is not None:
        pairs = cos.shape[-1]
        if cos.dim() != 2 or cos.shape != sin.shape or 2 * pairs > width:
            raise ValueError(f"rotary tables of {list(cos.shape)} do not fit heads of {width}")
        cos, sin = cos[cached].contiguous(), sin[cached].contiguous()
    longer = batch, groups, cached + 1, width
    results = token.new_empty((batch, 1, heads * width)), *map(keys.new_empty, (longer, longer))
    LIBRARY.decode(
        *(batch, heads, groups, cached, width, scale),
        *(token.contiguous(), keys.contiguous(), values.contiguous()),
        *(pairs, interleaved, cos, sin, *results),
    )
    return results  # type: ignore[return-value]
