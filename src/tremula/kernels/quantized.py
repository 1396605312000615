"""Products with quantised weights, which are widened a tile at a time and never kept.

They are operators of their own, so that no pass moves the widening to a prelude, and no backward
pass stores it. A graph holds the forms that PyTorch computes, until a row replaces them. A model
that is interpreted has no graph, and takes the kernels at once.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels.eager import can_call
from tremula.kernels.library import Library, kernel_operator
from tremula.kernels.rows import BYTE, Match, Row, Site, Stage, at

LIBRARY = Library("quantized.cpp")
_TILE = 2**20
"""Weights that PyTorch widens together."""
_FEW_ROWS = 4
"""Up to so many rows, it is quicker to read bytes again for each than to widen them."""
_EXACT_TERMS = {torch.uint8: 256, torch.int8: 512}
"""So many products of two bytes have an exact sum in float32."""
_BLOCKS = (
    "(Tensor x, Tensor packed, Tensor scales, Tensor? zeros, int bits, bool backward) -> Tensor"
)
_BYTES = "(Tensor x, Tensor weight) -> Tensor"
_operators = torch.library.Library("tremula_quantized", "DEF")


def unpacked(x: Tensor, bits: int) -> Tensor:
    """The numbers in the bytes of the last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, not {bits}")
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=x.device)
    return ((x[..., None] >> shifts) & (2**bits - 1)).flatten(-2)


def block_product(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, backward: bool
) -> Tensor:
    """``x @ weight.T``, or with ``backward`` ``x @ weight``, in float32.

    The weight is ``(packed[N, blocks, bytes] - zeros[N, bytes]) * scales[N, blocks]``.
    """
    product = times_blocks if can_call(LIBRARY, x) else _widened_blocks
    return product(x, packed, scales, zeros, bits, backward)


def byte_product(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight``, exactly, for int32 ``x`` from -255 to 255 and a matrix of bytes."""
    return (times_bytes if _has_few_rows(x) and can_call(LIBRARY, x) else _widened_bytes)(x, weight)


def _has_few_rows(x: Tensor) -> bool:
    return math.prod(x.shape[:-1]) <= _FEW_ROWS


def _block_result(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, backward: bool
) -> Tensor:
    (rows, blocks, width), shape = packed.shape, x.shape
    if bits not in (2, 4, 8) or not rows * blocks * width or width * 8 // bits % 16:
        raise ValueError("it needs 2, 4 or 8 bits, in blocks of a multiple of 16 weights")
    depth = blocks * width * 8 // bits
    zeros_form = torch.uint8, (rows, math.ceil(blocks * bits / 8))
    if (
        (packed.dtype, scales.dtype, scales.shape) != (torch.uint8, torch.float32, (rows, blocks))
        or (zeros is not None and (zeros.dtype, zeros.shape) != zeros_form)
        or shape[-1] != (rows if backward else depth)
    ):
        found = [(t.dtype, *t.shape) for t in (packed, scales, zeros) if t is not None]
        raise ValueError(f"weights {found} do not fit each other, or an input of {list(shape)}")
    return x.new_empty((*shape[:-1], depth if backward else rows))


def _byte_result(x: Tensor, weight: Tensor) -> Tensor:
    if x.dtype != torch.int32 or weight.dtype not in _EXACT_TERMS:
        raise ValueError(f"the weight must be int8 or uint8, not {weight.dtype}")
    if weight.dim() != 2 or x.shape[-1] != len(weight):
        raise ValueError(f"the shapes {list(x.shape)} and {list(weight.shape)} do not fit")
    return x.new_zeros(*x.shape[:-1], weight.shape[1])


@kernel_operator(_BLOCKS)
def times_blocks(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, backward: bool
) -> Tensor:
    result = _block_result(x, packed, scales, zeros, bits, backward)
    rows, blocks, width = packed.shape
    LIBRARY.times_blocks(
        *(rows, bits, blocks, width * 8 // bits, packed.contiguous(), scales.contiguous()),
        *(None if zeros is None else zeros.contiguous(), backward),
        *(math.prod(x.shape[:-1]), x.contiguous(), result),
    )
    return result


@kernel_operator(_BYTES)
def times_bytes(x: Tensor, weight: Tensor) -> Tensor:
    result, signed = _byte_result(x, weight), weight.dtype == torch.int8
    operands = x.contiguous(), weight.contiguous()
    LIBRARY.times_bytes(math.prod(x.shape[:-1]), *weight.shape, *operands, signed, result)
    return result


def _portable(schema: str, result: Callable[..., Tensor]) -> Callable[[Callable[..., Any]], Any]:
    """``custom_op`` would import Dynamo at the first call, which takes seconds."""

    def define(function: Callable[..., Any]) -> Any:
        name = _operators.define(function.__name__.lstrip("_") + schema)
        _operators.impl(name, function, "CompositeExplicitAutograd")
        _operators.impl(name, result, "Meta")
        return getattr(torch.ops.tremula_quantized, name).default

    return define


def _slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


@_portable(_BLOCKS, _block_result)
def _widened_blocks(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, backward: bool
) -> Tensor:
    result = _block_result(x, packed, scales, zeros, bits, backward)
    x, flat = x.reshape(-1, x.shape[-1]), result.view(-1, result.shape[-1])
    rows, blocks, width = packed.shape
    offsets: Any = 2 ** (bits - 1)
    for part in _slices(rows, max(_TILE // (blocks * width * 8 // bits), 1)):
        if zeros is not None:
            offsets = unpacked(zeros[part], bits)[:, :blocks, None]
        weight = (unpacked(packed[part], bits).float() - offsets) * scales[part, :, None]
        if backward:
            flat.addmm_(x[:, part], weight.flatten(1), beta=int(part.start > 0))
        else:
            torch.mm(x, weight.flatten(1).t(), out=flat[:, part])
    return result


@_portable(_BYTES, _byte_result)
def _widened_bytes(x: Tensor, weight: Tensor) -> Tensor:
    result = _byte_result(x, weight)
    (depth, columns), count = weight.shape, math.prod(x.shape[:-1])
    x, flat = x.reshape(count, depth).float(), result.view(count, columns)
    most = _EXACT_TERMS[weight.dtype]
    with torch.autocast(x.device.type, enabled=False):
        for part in _slices(columns, _TILE // most):
            for terms in _slices(depth, most):
                flat[:, part].add_((x[:, terms] @ weight[terms, part].float()).int())
    return result


def _keep_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.bits, ctx.transposed = inputs[4:]


def _block_gradient(product: Any, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return product(gradient, *ctx.saved_tensors, ctx.bits, not ctx.transposed), *[None] * 5


def _over_lanes(product: Any, _: Any, axes: Any, x: Tensor, *weights: Any) -> tuple[Tensor, int]:
    if any(axis is not None for axis in axes[1:]):
        raise ValueError("quantised weights must be the same in all lanes")
    return product(x.movedim(axes[0], 0), *weights), 0


for _product in (times_blocks, _widened_blocks):
    _gradient = functools.partial(_block_gradient, _product)
    torch.library.register_autograd(_product, _gradient, setup_context=_keep_weights)
for _product in (times_blocks, _widened_blocks, times_bytes, _widened_bytes):
    torch.library.register_vmap(_product, functools.partial(_over_lanes, _product))


@at(_widened_blocks, _widened_bytes)
def _quantized_products(site: Site, node: fx.Node) -> Match | None:
    operands: Any = node.args[:4]
    if node.target is _widened_bytes and not _has_few_rows(value(operands[0])):
        return None
    kernel, settings = times_bytes if node.target is _widened_bytes else times_blocks, node.args[4:]
    # PyTorch writes and reads each weight several times, as a float.
    saving = 32 * value(operands[1]).numel() * BYTE
    return Match(operands, [node], lambda *tensors: kernel(*tensors, *settings), saving)


ROWS = [Row("quantised product", Stage.ROUTINE, _quantized_products, 2e-6, [LIBRARY])]
