"""Chooses the results that take the memory of an operand which nothing needs any more."""

from collections.abc import Iterator

import torch
from torch import Tensor, fx

from tremula._torch.functional import in_place_variant
from tremula.backends.module import base_of
from tremula.graph import Spec, is_pointwise, value
from tremula.kernels.elementwise.passes import Pass, fused_pass
from tremula.kernels.rows import results

aten = torch.ops.aten


def reuse_memory(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The operand that each of some results must overwrite.

    A slot that the routine writes counts as free once its old value is dead, so a weight's
    update runs in the weight's own memory. This removes the final copy.
    """
    writes = {n.all_input_nodes[0]: n for n in graph.nodes if n.target is aten.copy_.default}
    last_read = {
        base_of(operand): node
        for node in graph.nodes
        for operand in node.all_input_nodes
        if writes.get(operand) is not node
    }
    options: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        for result, operand in _fitting(node):
            if last_read[base_of(operand)] is node and _is_unshared(node, operand):
                options.setdefault(result, []).append(operand)
    # An argument may be overwritten only by a chain of operators that ends in its new value.
    chosen: dict[fx.Node, fx.Node] = {}
    taken: set[fx.Node] = set()
    for slot, write in writes.items():
        new = write.all_input_nodes[-1]
        chain = _chain(slot, new, options, taken)
        if (
            chain
            and Spec.of(value(new)) == Spec.of(value(slot))
            and chosen.keys().isdisjoint(chain)
        ):
            chosen |= chain
            taken.update(chain.values())
            graph.erase_node(write)
    for result, operands in options.items():
        free = [x for x in operands if x not in taken and base_of(x).op != "placeholder"]
        if free and result not in chosen:
            chosen[result] = free[0]
            taken.add(free[0])
    return chosen


def _chain(
    slot: fx.Node, new: fx.Node, options: dict[fx.Node, list[fx.Node]], taken: set[fx.Node]
) -> dict[fx.Node, fx.Node]:
    """Overwrites that lead from a slot's old value to its new one, if there are any."""
    successors: dict[fx.Node, fx.Node] = {}
    work = [new]
    for result in work:
        found = [x for x in options.get(result, ()) if x not in taken and x not in successors]
        successors |= dict.fromkeys(found, result)
        work += found
        if slot in successors:
            break
    chain, operand = {}, slot
    while operand in successors:
        chain[successors[operand]] = operand
        operand = successors[operand]
    return chain


def _fitting(node: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each result of a call, with each operand whose place it could take."""
    if node.target is fused_pass:
        inputs, text = node.args
        outputs = results(node)
        for output, position in Pass.of(str(text)).reusable:
            if output in outputs:
                yield outputs[output], inputs[position]  # type: ignore[index, misc]
    elif in_place_variant(node.target) and isinstance(first := node.args[0], fx.Node):
        result = value(node)
        if isinstance(result, Tensor) and Spec.of(result) == Spec.of(value(first)):
            yield node, first


def _is_unshared(node: fx.Node, operand: fx.Node) -> bool:
    """Whether a call meets the memory of ``operand`` in only one order."""
    operands: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), operands.append)
    sharing = [x for x in operands if base_of(x) is base_of(operand)]
    if is_pointwise(node):
        return set(sharing) == {operand}
    return len(sharing) == 1
