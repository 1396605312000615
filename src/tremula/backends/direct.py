"""Runs a routine's operators one by one. It starts at once, and needs no compiler."""

import torch
from torch import Tensor, fx

from tremula._torch.functional import in_place_variant
from tremula.backends.module import Kernel, base_of, let_views_copy, to_fx, to_kernel
from tremula.graph import Spec, value
from tremula.transforms.routine import Routine

aten = torch.ops.aten


def build(routine: Routine) -> Kernel:
    graph = to_fx(routine)
    _reuse_memory(graph)
    _write_early(graph)
    let_views_copy(graph)
    return to_kernel(graph)


def _reuse_memory(graph: fx.Graph) -> None:
    """Let an element-wise operator overwrite its first operand, if nothing else needs that.

    A slot that the routine writes counts as free once its old value is dead, so a weight's
    update runs in the weight's own memory, and the final copy disappears.
    """
    writes = {n.all_input_nodes[0]: n for n in graph.nodes if n.target is aten.copy_.default}
    last_read = {
        base_of(operand): node
        for node in graph.nodes
        for operand in node.all_input_nodes
        if writes.get(operand) is not node
    }
    overwrites = {}
    for node in graph.nodes:
        first = node.args[0] if node.args and in_place_variant(node.target) else None
        dead = isinstance(first, fx.Node) and last_read[base_of(first)] is node
        if dead and _fits(node, first):  # type: ignore[arg-type]
            overwrites[node] = base_of(first)  # type: ignore[arg-type]
    # An argument may be overwritten only by a chain of operators that ends in its new value.
    allowed = set()
    for slot, write in writes.items():
        chain = [write.all_input_nodes[1]]
        while chain[-1] in overwrites and overwrites[chain[-1]] is chain[-1].args[0]:
            chain.append(overwrites[chain[-1]])
        if chain[-1] is slot:
            allowed.update(chain)
            graph.erase_node(write)
    for node, owner in overwrites.items():
        if owner.op != "placeholder" or node in allowed:
            node.target = in_place_variant(node.target)


def _write_early(graph: fx.Graph) -> None:
    """Write each slot as soon as its old value is dead, so that new values do not pile up."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    final = set(writes)
    last_use = {
        base_of(operand): node
        for node in graph.nodes
        if node not in final and node.op != "output"
        for operand in node.all_input_nodes
    }
    for write in writes:
        slot, new = write.all_input_nodes[0], write.all_input_nodes[-1]
        if new.op != "placeholder":
            max(new, last_use.get(slot, new)).append(write)


def _fits(node: fx.Node, first: fx.Node) -> bool:
    """Whether ``node``'s result can take the place of its operand ``first``."""
    result = value(node)
    if not isinstance(result, Tensor) or Spec.of(result) != Spec.of(value(first)):
        return False
    others = (operand for operand in node.all_input_nodes if operand is not first)
    return all(base_of(operand) is not base_of(first) for operand in others)
