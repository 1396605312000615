"""Products with quantised weights, which are widened a tile at a time and never kept.

They are operators of their own, so that no pass moves the widening to a prelude, and no backward
pass stores it. Where the C++ cannot run, PyTorch does the same more slowly.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tremula.kernels.library import BuildError, Library
from tremula.plan import Tuning
from tremula.toolchain import warn_once

LIBRARY = Library("quantized.cpp")
_TILE = 2**20
"""Weights that are widened together."""
_FEW_ROWS = 4
"""Up to so many rows, it is quicker to read the weights again for each than to widen them."""
_EXACT_TERMS = {torch.uint8: 256, torch.int8: 512}
"""So many products of two bytes have an exact sum in float32."""


@functools.cache
def _has_library() -> bool:
    if not Tuning().kernels:
        return False
    try:
        LIBRARY.load()
    except BuildError as error:
        warn_once(str(error), "PyTorch's own operators run, more slowly.")
        return False
    return True


def _slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def unpacked(x: Tensor, bits: int) -> Tensor:
    """The numbers in the bytes of the last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, not {bits}")
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=x.device)
    return ((x[..., None] >> shifts) & (2**bits - 1)).flatten(-2)


def _widened(packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
    rows, blocks, size = *scales.shape, packed.shape[2] * 8 // bits
    if packed.is_cpu and _has_library():
        result = scales.new_empty(rows, blocks * size)
        LIBRARY.widen_blocks(rows, bits, blocks, size, packed, scales, zeros, result)
        return result
    offsets = 2 ** (bits - 1) if zeros is None else unpacked(zeros, bits)[:, :blocks, None]
    return ((unpacked(packed, bits).float() - offsets) * scales[..., None]).flatten(1)


@torch.library.custom_op("tremula_quantized::block_product", mutates_args=())
def block_product(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, backward: bool
) -> Tensor:
    """``x @ weight.T``, or with ``backward`` ``x @ weight``, in float32.

    The weight is ``(packed[N, blocks, bytes] - zeros[N, bytes]) * scales[N, blocks]``.
    """
    result = _block_result(x, packed, scales, zeros, bits, backward)
    x, flat = x.reshape(-1, x.shape[-1]).contiguous(), result.view(-1, result.shape[-1])
    packed, scales = packed.contiguous(), scales.contiguous()
    zeros = None if zeros is None else zeros.contiguous()
    (rows, blocks), size = scales.shape, packed.shape[2] * 8 // bits
    if not backward and len(x) <= _FEW_ROWS and x.is_cpu and _has_library():
        LIBRARY.times_blocks(rows, bits, blocks, size, packed, scales, zeros, len(x), x, flat)
        return result
    for part in _slices(rows, max(_TILE // (blocks * size), 1)):
        weight = _widened(packed[part], scales[part], None if zeros is None else zeros[part], bits)
        if backward:
            flat.addmm_(x[:, part], weight, beta=int(part.start > 0))
        else:
            torch.mm(x, weight.t(), out=flat[:, part])
    return result


def _block_result(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, backward: bool
) -> Tensor:
    rows, blocks, width = packed.shape
    if bits not in (2, 4, 8) or not packed.numel() or width * 8 // bits % 16:
        raise ValueError("it needs 2, 4 or 8 bits, in blocks of a multiple of 16 weights")
    depth = blocks * width * 8 // bits
    found = [(t.dtype, *t.shape) for t in (packed, scales, zeros) if t is not None]
    wanted = [(torch.uint8, *packed.shape), (torch.float32, rows, blocks)]
    wanted += [(torch.uint8, rows, math.ceil(blocks * bits / 8))] * (zeros is not None)
    if found != wanted or x.shape[-1] != (rows if backward else depth):
        raise ValueError(f"weights {found} do not fit each other, or an input of {list(x.shape)}")
    return x.new_empty(*x.shape[:-1], depth if backward else rows)


def _keep_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.bits, ctx.transposed = inputs[4:]


def _block_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return block_product(gradient, *ctx.saved_tensors, ctx.bits, not ctx.transposed), *[None] * 5


@torch.library.custom_op("tremula_quantized::byte_product", mutates_args=())
def byte_product(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight``, exactly, for int32 ``x`` from -255 to 255 and a matrix of bytes."""
    result = _byte_result(x, weight).zero_()
    (depth, columns), count = weight.shape, math.prod(x.shape[:-1])
    x, flat = x.reshape(count, depth).contiguous(), result.view(count, columns)
    if count <= _FEW_ROWS and x.is_cpu and _has_library():
        signed = weight.dtype == torch.int8
        LIBRARY.times_bytes(count, depth, columns, x, weight.contiguous(), signed, flat)
        return result
    x = x.float()
    most = _EXACT_TERMS[weight.dtype]
    with torch.autocast(x.device.type, enabled=False):
        for part in _slices(columns, _TILE // most):
            for terms in _slices(depth, most):
                flat[:, part].add_((x[:, terms] @ weight[terms, part].float()).int())
    return result


def _byte_result(x: Tensor, weight: Tensor) -> Tensor:
    if x.dtype != torch.int32 or weight.dtype not in _EXACT_TERMS:
        raise ValueError(f"the weight must be int8 or uint8, not {weight.dtype}")
    if weight.dim() != 2 or x.shape[-1] != len(weight):
        raise ValueError(f"the shapes {list(x.shape)} and {list(weight.shape)} do not fit")
    return x.new_empty(*x.shape[:-1], weight.shape[1])


def _over_lanes(product: Any, _: Any, axes: Any, x: Tensor, *weights: Any) -> tuple[Tensor, int]:
    if any(axis is not None for axis in axes[1:]):
        raise ValueError("quantised weights must be the same in all lanes")
    return product(x.movedim(axes[0], 0), *weights), 0


block_product.register_fake(_block_result)
block_product.register_autograd(_block_gradient, setup_context=_keep_weights)
block_product.register_vmap(functools.partial(_over_lanes, block_product))
byte_product.register_fake(_byte_result)
byte_product.register_vmap(functools.partial(_over_lanes, byte_product))
