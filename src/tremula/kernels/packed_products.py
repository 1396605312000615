"""Products by a frozen weight, which is packed once, with the activation after them."""

import math
from typing import cast

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels.epilogues import Epilogue, with_activation
from tremula.kernels.frozen_layers import WIDE
from tremula.kernels.library import Library, kernel_operator
from tremula.kernels.rows import (
    BYTE,
    CALL,
    MULTIPLICATION,
    Match,
    Row,
    Site,
    Stage,
    are_float32,
    at,
    with_strides_of,
)

aten = torch.ops.aten
LIBRARY = Library("packed_products.cpp")
_FEWEST_ROWS, _MOST_ROWS = 4, 384
"""Outside these, a packed copy of a large weight gains too little for its memory."""
_SMALL_WEIGHT = 1 << 21


@kernel_operator("(Tensor right) -> Tensor")
def pack(right: Tensor) -> Tensor:
    """For ``packed_product``."""
    depth, columns = right.shape
    panels = right.new_zeros(math.ceil(columns / WIDE) * WIDE, depth)
    LIBRARY.pack_right(columns, depth, right, *right.stride(), panels)
    return panels


@kernel_operator(
    "(Tensor left, Tensor panels, int columns, Tensor? addend, int kind, float first, float second)"
    " -> Tensor"
)
def packed_product(
    left: Tensor, panels: Tensor, columns: int, addend: Tensor | None, *activation: float
) -> Tensor:
    """``activation(left @ right + addend)``, of tensors that are not empty."""
    rows, depth = left.shape
    result, bias = left.new_empty(rows, columns), None
    if addend is not None and addend.shape == (columns,):
        bias, addend = addend.contiguous(), None
    elif addend is not None:
        addend = addend.expand(rows, columns).contiguous()
    operands = left.contiguous(), panels.contiguous(), bias, addend
    LIBRARY.packed_product(rows, columns, depth, *operands, *activation, result)
    return result


def _pays(site: Site, rows: int, weight: Tensor) -> bool:
    if _FEWEST_ROWS <= rows <= _MOST_ROWS:
        return True
    # In training, many rows are better left to the product that skips rows of zeros.
    return not site.trains and weight.numel() <= _SMALL_WEIGHT


@at(aten.mm.default, aten.addmm.default)
def _packed_products(site: Site, node: fx.Node) -> Match | None:
    *addend, left, right = cast(list[fx.Node], node.args)
    scaled = any(factor != 1 for factor in node.kwargs.values())
    if scaled or not are_float32(node) or right not in site.frozen or node in site.frozen:
        return None
    (rows, columns), weight = value(node).shape, value(right)
    if not rows * weight.numel() or not _pays(site, rows, weight):
        return None
    # A sum is left to the norm that usually follows it, which reads both terms in its one pass.
    epilogue = with_activation(site, Epilogue(node), 1)
    last = epilogue.result

    def multiply(left: Tensor, right: Tensor, addend: Tensor | None) -> Tensor:
        y = packed_product(left, pack(right), columns, addend, *epilogue.activation)
        return with_strides_of(last, y.view(value(last).shape))

    # With few rows, PyTorch's product is slow to read the weight.
    saving = max(0.25 * rows * weight.numel() * MULTIPLICATION, weight.nbytes * BYTE)
    saving += epilogue.bytes_saved * BYTE - CALL
    return Match([left, right, next(iter(addend), None)], [last], multiply, saving)


ROWS = [Row("packed product", Stage.ROUTINE, _packed_products, 2e-6, [LIBRARY])]
