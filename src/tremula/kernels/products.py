"""Matrix products."""

import math

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels.library import Library, kernel_operator
from tremula.kernels.rows import CALL, MULTIPLICATION, Match, Row, Site, Stage, are_float32, at

aten = torch.ops.aten
LIBRARY = Library("products.cpp")


@kernel_operator("(Tensor left, Tensor right, Tensor? addend) -> Tensor")
def product(left: Tensor, right: Tensor, addend: Tensor | None) -> Tensor:
    """``left @ right + addend``, of matrices or of stacks of them, which share the addend."""
    result = left.new_empty((*left.shape[:-1], right.shape[-1]))
    return multiply_into(result, left, right, addend)


def multiply_into(result: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> Tensor:
    """``product``, for other kernels. ``result`` is contiguous, and may be the addend."""
    *count, rows, depth = left.shape
    columns = right.shape[-1]
    if addend is not None:
        addend = addend.expand(rows, columns)
        addend = addend if addend.stride(1) == 1 else addend.contiguous()
    LIBRARY.product(
        *(math.prod(count), rows, columns, depth),
        *(left, left.stride(0), *left.stride()[-2:]),
        *(right, right.stride(0), *right.stride()[-2:]),
        *(result, addend, 0 if addend is None else addend.stride(0)),
    )
    return result


@at(aten.mm.default, aten.bmm.default, aten.addmm.default)
def _products(site: Site, node: fx.Node) -> Match | None:
    *addend, left, right = node.args
    if node.kwargs or not are_float32(node):
        return None
    saving = 0.2 * value(node).numel() * value(left).shape[-1] * MULTIPLICATION - CALL
    return Match([left, right, *(addend or [None])], [node], product, saving)


ROWS = [Row("product", Stage.ROUTINE, _products, 2e-6, [LIBRARY])]
