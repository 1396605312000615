"""A routine as an FX module that takes its arguments in order and writes slots in place."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import add_copy, is_view
from tremula.kernels.library import SLOT_UPDATES
from tremula.transforms.routine import Routine

aten = torch.ops.aten
Kernel = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Takes a list of a routine's arguments, which it may empty, and returns its results."""


def base_of(node: fx.Node) -> fx.Node:
    """The node that owns the memory of ``node``'s result."""
    while node.op == "call_function" and is_view(node):
        node = node.all_input_nodes[0]
    return node


def to_fx(routine: Routine) -> fx.Graph:
    graph, source = fx.Graph(), routine.graph
    arguments = {key: graph.placeholder(f"a{i}") for i, key in enumerate(routine.arguments)}
    copies = {node: arguments[key] for key, node in source.inputs.items()}
    for node, copy in copies.items():
        copy.meta["val"] = node.meta["val"]
    for node in source.nodes:
        if node.target in (aten.detach.default, aten.alias.default):
            copies[node] = copies[node.all_input_nodes[0]]
        else:
            copies[node] = add_copy(graph, node, copies.__getitem__)

    def add(op: Any, *args: fx.Node) -> fx.Node:
        node = graph.call_function(op, args)
        node.meta["val"] = args[-1].meta["val"]
        return node

    written = {arguments[key] for key in routine.writes}
    values = {}
    for key, node in source.outputs.items():
        node = copies[node]
        # Nothing may still be a view of a slot that is about to change, or that the caller owns.
        base = base_of(node)
        borrowed = base in written if key in routine.writes else base.op == "placeholder"
        values[key] = add(aten.clone.default, node) if borrowed else node
    uses = Counter(values.values())
    for key in routine.writes:
        slot, new = arguments[key], values[key]
        if uses[new] > 1 or not _update_in_place(slot, new, written):
            add(aten.copy_.default, slot, new)
    graph.output(tuple(values[key] for key in routine.results))
    return graph


def _update_in_place(slot: fx.Node, new: fx.Node, written: Collection[fx.Node]) -> bool:
    """Compute a slot's new value in the slot, after all its readers, if an operator can."""
    if new.target not in SLOT_UPDATES or new.args[0] is not slot or new.users:
        return False
    if any(base_of(x) in written for x in new.all_input_nodes[1:]):
        return False
    slot.graph.call_function(SLOT_UPDATES[new.target], new.args).meta["val"] = None
    slot.graph.erase_node(new)
    return True


def let_views_copy(graph: fx.Graph) -> None:
    """Real kernels, and rewrites, may choose other strides than those that were traced."""
    for node in graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default


def to_kernel(graph: fx.Graph, consumes: bool) -> Kernel:
    """Not through a GraphModule, whose source FX would keep for as long as the process lives.

    If it ``consumes`` its list of arguments, each can be freed straight after its last use.
    """
    code = graph.python_code("self")
    names = ", ".join(node.target for node in graph.find_nodes(op="placeholder"))
    head = f"def forward(given):\n    [{names}] = given" + "; given.clear()" * consumes
    source = re.sub(r"def forward\(.*", head, code.src, count=1)
    exec(compile(source, "<routine>", "exec"), code.globals)
    return code.globals["forward"]
