"""Orders a routine's operators so that less memory is in use at once."""

from collections import defaultdict

import torch
from torch import fx

from tremula._torch.functional import is_in_place
from tremula.backends.module import base_of
from tremula.graph import namespace_of, new_bytes, value

aten = torch.ops.aten
_NEGLIGIBLE_BYTES = 64


def free_early(graph: fx.Graph) -> None:
    """Run an operator as soon as it can if it frees more than it allocates.

    Above all, each weight's update then follows its gradient, which is still in the cache.
    """
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    writes = {node for node in nodes if node.target is aten.copy_.default}
    slots = {write.all_input_nodes[0] for write in writes}
    owners = {node: dict.fromkeys(map(base_of, node.all_input_nodes)) for node in graph.nodes}
    readers: dict[fx.Node, set[fx.Node]] = defaultdict(set)
    for node in graph.nodes:
        for owner in owners[node]:
            if not (node in writes and owner is node.args[0]):
                readers[owner].add(node)
    missing = {node: sum(x.op != "placeholder" for x in node.all_input_nodes) for node in nodes}

    def pays(node: fx.Node) -> bool:
        if missing.get(node, 1) or node in writes or not _may_move(node):
            return False
        dying = (x for x in owners[node] if len(readers[x]) == 1)
        freed = sum(_size(x) for x in dying if x.op != "placeholder" or x in slots)
        return new_bytes(node) < max(freed, _NEGLIGIBLE_BYTES)

    order = []
    for start in [*filter(pays, nodes), *nodes]:
        work = [start]
        while work:
            node = work.pop()
            if node not in missing or (node is not start and not pays(node)):
                continue
            del missing[node]
            order.append(node)
            for user in filter(missing.__contains__, node.users):
                missing[user] -= 1
            for owner in owners[node]:
                readers[owner].discard(node)
                work += readers[owner] if len(readers[owner]) == 1 else ()
            work += reversed(node.users)
    output = graph.output_node()
    for node in order:
        output.prepend(node)


def _may_move(node: fx.Node) -> bool:
    """Not so collectives, calls to the host, users' own operators, and what writes in place."""
    return not is_in_place(node) and namespace_of(node) in ("aten", "tremula_kernels")


def _size(node: fx.Node) -> int:
    x = value(node)
    return x.numel() * x.itemsize if isinstance(x, torch.Tensor) else 0


def write_early(graph: fx.Graph) -> None:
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
