"""A sum over a stack of products, or of lookups' gradients, without making the stack.

Replicas that share a device add up their gradients so, and their shards of a tensor-parallel layer.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import new_bytes, value
from tremula.kernels.rows import BYTE, CALL, Match, Row, Site, Stage, are_float32, arguments, at

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.detach.default, aten.alias.default)


def _is_sum(node: fx.Node) -> bool:
    """Of two tensors of its own shape."""
    if node.target is not aten.add.Tensor or node.kwargs:
        return False
    return [value(x).shape for x in node.all_input_nodes] == [value(node).shape] * 2


def _terms(site: Site, total: Any) -> Iterator[tuple[fx.Node, float]]:
    """The nodes and factors whose sum has the elements of ``total``, in the same order."""
    work = [(total, 1.0)]
    while work:
        node, factor = work.pop()
        alone = site.only_user(node)
        if alone and (node.target in _RESHAPES or _is_sum(node)):
            work += [(x, factor) for x in reversed(node.all_input_nodes)]
        elif alone and node.target is aten.mul.Tensor and isinstance(node.args[1], int | float):
            work.append((node.args[0], factor * node.args[1]))
        else:
            yield node, factor


def _is_stack(node: fx.Node, count: int) -> bool:
    if node.target is aten.embedding_dense_backward.default:
        a = arguments(node)
        return (
            a["num_weights"] % count == 0 and a["padding_idx"] < 0 and not a["scale_grad_by_freq"]
        )
    return node.target is aten.bmm.default and len(value(node)) == count


def _summed(node: fx.Node, factor: float, count: int, first: Tensor, second: Tensor) -> Tensor:
    def scaled(x: Tensor) -> Tensor:
        return x if factor == 1 else x * factor

    if node.target is aten.bmm.default:
        return scaled(first.transpose(0, 1).flatten(1) @ second.flatten(0, 1))
    height = len(value(node)) // count  # The factor goes in first, to keep the result sparse.
    return aten.embedding_dense_backward(scaled(first), second % height, height, -1, False)


def _copied_bytes(node: fx.Node) -> int:
    """Of a product's operands whose matrices do not follow one another along the summed axis."""
    operands: Any = zip(node.args, (2, 1), strict=True) if node.target is aten.bmm.default else ()
    pairs = ((value(x), axis) for x, axis in operands)
    return sum(4 * x.numel() for x, k in pairs if x.stride(0) != x.shape[k] * x.stride(k))


@at(aten.sum.dim_IntList)
def _totals(site: Site, node: fx.Node) -> Match | None:
    a = arguments(node)
    stack = value(a["self"])
    if len(a["dim"] or ()) != 1 or not stack.dim() or not stack.numel():
        return None
    count, terms = stack.shape[a["dim"][0]], list(_terms(site, a["self"]))
    if count == 1 or math.prod(stack.shape[: a["dim"][0]]) > 1 or not are_float32(node):
        return None
    if not all(site.only_user(x) and _is_stack(x, count) and are_float32(x) for x, _ in terms):
        return None

    def total(*operands: Tensor) -> Tensor:
        pairs = zip(terms, operands[::2], operands[1::2], strict=True)
        first, *rest = (_summed(*term, count, x, y) for term, x, y in pairs)
        rest = [x if x.shape == first.shape else x.view(first.shape) for x in rest]
        return functools.reduce(torch.add, rest, first).view(value(node).shape)

    inputs: list[Any] = [x for term, _ in terms for x in term.args[:2]]
    spared = sum(2 * new_bytes(x) * (1 - 1 / count) - _copied_bytes(x) for x, _ in terms)
    return Match(inputs, [node], total, spared * BYTE - CALL)


ROWS = [Row("summed stack", Stage.TYPES, _totals, 1e-5)]
