"""Matrix products."""

import math
from typing import cast

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels import zero_rows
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
    if not zero_rows.multiplied_without_zeros(_multiply, result, left, right, addend):
        _multiply(result, left, right, addend)
    return result


def _multiply(result: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> None:
    *count, rows, depth = left.shape
    columns = right.shape[-1]
    LIBRARY.product(
        *(math.prod(count), rows, columns, depth),
        *(left, left.stride(0), *left.stride()[-2:]),
        *(right, right.stride(0), *right.stride()[-2:]),
        *(result, *_with_row_step(addend, rows, columns)),
    )


def _with_row_step(addend: Tensor | None, rows: int, columns: int) -> tuple[Tensor | None, int]:
    if addend is None:
        return None, 0
    addend = addend.expand(rows, columns)
    addend = addend if addend.stride(1) == 1 else addend.contiguous()
    return addend, addend.stride(0)


def transposed_result(site: Site, node: fx.Node) -> fx.Node | None:
    """The transpose of a product, if that is all that is read of it."""
    chain = [node]
    while (user := site.only_user(chain[-1])) and user.target is aten.t.default:
        chain.append(user)
    return None if len(chain) % 2 else chain[-1]


def _saving(node: fx.Node, share: float) -> float:
    return share * value(node).numel() * value(node.args[-1]).shape[-2] * MULTIPLICATION - CALL  # type: ignore[arg-type]


@at(aten.mm.default, aten.bmm.default, aten.addmm.default)
def _products(site: Site, node: fx.Node) -> Match | None:
    *addend, left, right = operands = cast(list[fx.Node], node.args)
    if node.kwargs or not are_float32(node):
        return None
    # Packing does not pay for a few rows, nor a tile for a few terms.
    rows, depth = value(left).shape[-2:]
    saving = _saving(node, 0.2 - 6 / max(rows, 1) - 2 / max(depth, 1))
    if not addend and (result := transposed_result(site, node)):
        return Match(operands, [result], lambda a, b: product(b.t(), a.t(), None), saving)
    return Match([left, right, next(iter(addend), None)], [node], product, saving)


ROWS = [
    Row("product", Stage.ROUTINE, _products, 2e-6, [LIBRARY, zero_rows.LIBRARY]),
]
