"""Recognises gradient rules that give the same total whether gradients are summed first or last."""

from typing import Any

import torch
from torch import fx

from tremula.graph import Graph, descendants, family_of, is_view, namespace_of

aten = torch.ops.aten

# For each operator, the sets of operands that it is linear in, while the others stay fixed.
_LINEAR_IN: dict[Any, list[set[int]]] = {
    **{op: [{0}] for op in (aten.clone, aten.neg, aten.sum, aten.mean, aten.div)},
    **{op: [{0}, {1}] for op in (aten.mul, aten.mm, aten.bmm)},
    **{op: [{0, 1}] for op in (aten.add, aten.sub)},
    aten.where: [{1, 2}],
}


def _is_zero(operand: Any) -> bool:
    if not isinstance(operand, fx.Node):
        return operand == 0
    family = family_of(operand)
    if family in (aten.full, aten.scalar_tensor):
        return _is_zero(operand.args[-1])
    return family in (aten.zeros, aten.zeros_like)


def _keeps_linearity(node: fx.Node, varying: set[fx.Node]) -> bool:
    family, args = family_of(node), node.args
    positions = {i for i, x in enumerate(args) if isinstance(x, fx.Node) and x in varying}
    if family in (aten.masked_fill, aten.index_put):
        return varying.intersection(node.all_input_nodes) == {args[0]} and _is_zero(args[2])
    if family is aten.zeros_like or is_view(node):
        return True
    return node.kwargs.get("rounding_mode") is None and any(
        positions and positions <= linear and all(_is_zero(args[i]) for i in linear - positions)
        for linear in _LINEAR_IN.get(family, ())
    )


def is_linear(rule: Graph) -> bool:
    """False where in doubt."""
    if any(key.kind == "random" for key in rule.inputs):
        return False
    varying = descendants(node for key, node in rule.inputs.items() if key.kind == "gradient")
    return all(node in varying or _is_zero(node) for node in rule.outputs.values()) and all(
        _keeps_linearity(node, varying) if node in varying else namespace_of(node) == "aten"
        for node in rule.nodes
    )
