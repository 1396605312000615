"""Recognises the quarter turn in a rotary embedding: halves of a row swap, and one changes sign."""

from typing import Any, NamedTuple

import torch
from torch import fx

from tremula.graph import value
from tremula.kernels.elementwise.storage import Form, Storage
from tremula.kernels.rows import arguments

aten = torch.ops.aten


class Turn(NamedTuple):
    """``sign * cat([-second, first], -1)``, of the halves of ``form`` in ``owner``."""

    owner: fx.Node
    form: Form
    sign: int
    inner: tuple[fx.Node, ...]
    """The operators that it stands for, apart from the last."""


def _is_private(node: Any, operator: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is operator and len(node.users) == 1


def _joined(node: fx.Node) -> tuple[list[Any], list[Any]]:
    """What ``node`` puts side by side along the last axis, and the padding that it does so with."""
    shape = value(node).shape
    if node.target is aten.cat.default:
        named = arguments(node)
        return list(named["tensors"]) if named["dim"] in (-1, len(shape) - 1) else [], []
    padded = node.args if node.target is aten.add.Tensor and not node.kwargs else ()
    parts = {}
    for each in padded:  # The gradients of two slices.
        if _is_private(each, aten.slice_backward.default) and value(each).shape == shape:  # type: ignore[arg-type]
            part, _, axis, start, end, step = each.args  # type: ignore[union-attr]
            if axis in (-1, len(shape) - 1):
                parts[range(shape[-1])[start:end:step]] = part  # type: ignore[index]
    halves = range(shape[-1] // 2), range(shape[-1] // 2, shape[-1])
    return ([parts[x] for x in halves], [*padded]) if parts.keys() == {*halves} else ([], [])


def as_turn(storage: Storage, node: fx.Node) -> Turn | None:
    parts, inner = _joined(node)
    negated = [x for x in parts if _is_private(x, aten.neg.default)]
    if len(parts) != 2 or len(negated) != 1:
        return None
    (owner, second), (other, first) = (storage[x.args[0] if x in negated else x] for x in parts)
    *leading, half = first.shape
    shape = (*leading, 2 * half)
    follows = second == first._replace(offset=first.offset + half * first.strides[-1])
    alike = (value(node).shape, value(node).dtype) == (shape, value(owner).dtype)
    if owner is not other or not follows or not alike:
        return None
    return Turn(
        owner, first._replace(shape=shape), 1 if parts[0] in negated else -1, (*inner, *negated)
    )
