"""Recognises ``random_bits.uniform`` in a graph, so that a kernel can draw the same numbers.

In C++, ``Stream(key)`` of native/random.h draws them.
"""

from typing import Any, NamedTuple

import torch
from torch import fx

from tremula.graph import is_view, value
from tremula.ops.random_bits import GRID, MASK, MULTIPLIERS

aten = torch.ops.aten


class Uniform(NamedTuple):
    """``uniform(key, shape)``. In a routine, the nodes broadcast to a shape that has lanes."""

    key: fx.Node
    shape: tuple[int, ...]
    counter: fx.Node
    """Numbers the elements of one lane."""
    step: fx.Node
    """What ``uniform`` multiplies the counter by, which follows from the key."""


def _operands(node: Any, operator: Any) -> tuple[Any, Any]:
    if isinstance(node, fx.Node) and node.target is operator and not node.kwargs:
        return node.args  # type: ignore[return-value]
    return None, None


def _operand(node: Any, operator: Any, number: float) -> Any:
    """``x``, if ``node`` is ``operator(x, number)``."""
    x, other = _operands(node, operator)
    return x if other == number else None


def _mixed(node: Any) -> Any:
    """``x``, if ``node`` is ``mix(x)``."""

    def folded(node: Any, shift: int) -> Any:
        x, shifted = _operands(node, aten.bitwise_xor.Tensor)
        return x if _operand(shifted, aten.__rshift__.Scalar, shift) is x else None

    for multiplier in reversed(MULTIPLIERS):
        product = _operand(folded(node, 15), aten.bitwise_and.Scalar, MASK)
        node = _operand(product, aten.mul.Tensor, multiplier)
    return folded(node, 16)


def _viewed(node: Any) -> Any:
    while isinstance(node, fx.Node) and is_view(node):
        node = node.args[0]
    return node


def as_uniform(node: fx.Node) -> Uniform | None:
    """What ``node`` draws, if it is the result of ``uniform``."""
    cast = _operand(node, aten.mul.Tensor, GRID)
    if not isinstance(cast, fx.Node) or cast.target is not aten._to_copy.default:
        return None
    counter = _mixed(_operand(cast.args[0], aten.__rshift__.Scalar, 8))
    offset, key = _operands(_operand(counter, aten.bitwise_and.Scalar, MASK), aten.add.Tensor)
    index, step = _operands(offset, aten.mul.Tensor)
    shifted = _operand(_viewed(step), aten.bitwise_or.Scalar, 1)
    seed = _mixed(_operand(shifted, aten.__rshift__.Scalar, 2))
    if seed is None or _viewed(seed) is not _viewed(key):
        return None
    numbered = getattr(_viewed(index), "target", None) is aten.arange.default
    if not numbered or not value(index).is_contiguous() or value(node).dtype != torch.float32:
        return None
    if value(index).numel() != value(_viewed(index)).numel():  # Only some of the draws.
        return None
    return Uniform(key, tuple(value(index).shape), index, step)
