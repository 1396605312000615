"""A traced graph as a list of items, in an order in which each layer's work lies together."""

import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import Graph, Key, ancestors, is_view, tensors_in, value
from tremula.kernels.elementwise.storage import is_dense
from tremula.kernels.frozen import is_pure
from tremula.transforms.calls import Call, all_nodes
from tremula.transforms.control import Branch, Loop
from tremula.transforms.layout import Layout
from tremula.transforms.repeats import Item, spelling

aten = torch.ops.aten
_ALIASES = (aten.detach.default, aten.alias.default)
_LOOKUP_GRADIENTS = {aten.embedding_dense_backward.default, aten._embedding_bag_backward.default}
_KEEP_ZEROS = (*_ALIASES, aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor)


def is_scheduled(work: Any) -> bool:
    """Whether it is a node that runs as actions of the schedule."""
    return isinstance(getattr(work, "target", None), Loop | Branch)


def has_scheduled(call: Call) -> bool:
    return any(map(is_scheduled, all_nodes(call.graph)))


def operands_of(scheduled: Any) -> list[fx.Node]:
    """An alias of a slot would be copied on its way, so the slot stands in for it."""

    def origin(node: Any) -> fx.Node:
        return origin(node.args[0]) if node.target in _ALIASES else node

    return [origin(node) for node in scheduled.args[0]]


def _size(node: fx.Node) -> int:
    """A pass that was not worth a call is not worth a routine either."""
    if isinstance(node.target, Call):
        return len(node.target.graph.nodes)
    return node.meta["note"] is None


def _is_sparse(node: fx.Node, sparse: Collection[fx.Node]) -> bool:
    """Whether it is a table's gradient, which kernels keep as a few rows."""
    if node.target not in _KEEP_ZEROS:
        return node.target in _LOOKUP_GRADIENTS and value(node).device.type == "cpu"
    tables = [x for x in node.all_input_nodes if value(x).dim()]
    return bool(tables) and all(x in sparse for x in tables)


def _free_nodes(graph: Graph, sparse_rows: bool) -> set[fx.Node]:
    """What each routine makes for itself, so that routines pass only dense tensors of their own.

    A weight's cast is among them, or a routine could not see that the weight never changes.
    So is a sparse gradient, which would otherwise be written out whole.
    """
    weights = {node for key, node in graph.inputs.items() if key.kind == "state"}
    free = set(graph.inputs.values())
    sparse: set[fx.Node] = set()
    passed = {x for node in filter(is_scheduled, graph.nodes) for x in operands_of(node)}
    passed |= {x.all_input_nodes[0] for x in passed if x.target is operator.getitem}
    for node in (node for node in graph.nodes if node not in passed):
        if node.target is aten._to_copy.default and node.args[0] in weights:
            free.add(node)
        elif sparse_rows and _is_sparse(node, sparse):
            sparse.add(node)
            free.add(node)
        elif is_view(node):
            dense = node.target is operator.getitem or all(map(is_dense, tensors_in(value(node))))
            if node.args[0] in free or not dense:
                free.add(node)
            if node.args[0] in weights:
                weights.add(node)
    return free.difference(graph.inputs.values())


def items_of(graph: Graph, layout: Layout) -> Iterator[Item]:
    """Each call, whose work is its node; and then each output, whose work is its key."""
    free = _free_nodes(graph, layout.plan.tuning.kernels)

    def with_views(nodes: Sequence[fx.Node]) -> list[fx.Node]:
        return sorted(ancestors(free.intersection(nodes), free.__contains__) & free)

    for node in graph.nodes:
        if node not in free and node.target is not operator.getitem:
            parts = [] if isinstance(value(node), Tensor) else sorted(node.users)
            reads: list[fx.Node] = []
            kind = spelling([*with_views(node.all_input_nodes), node, *parts], (), reads)
            if is_scheduled(node):
                kind, reads = node, list(dict.fromkeys(operands_of(node)))
            yield Item(kind, reads, parts or [node], _size(node), node)
    for key, node in graph.outputs.items():
        reads, slot = [graph.inputs[key]] if key in graph.inputs else [], layout.slots.get(key)
        kind = len(reads), slot and slot.spec, spelling(with_views([node]), [node], reads)
        yield Item(kind, reads, (), 0, key)


def _has_effects(node: fx.Node) -> bool:
    nodes = all_nodes(node.target.graph) if isinstance(node.target, Call) else [node]
    return not all(map(is_pure, nodes))


def in_order(graph: Graph, items: Sequence[Item]) -> list[Item]:
    """The passes keep their order. Each output comes as soon as it can, with what only it needs.

    So a layer's update follows its gradients, which then die. Collectives keep their order too.
    """
    makers = {node: at for at, item in enumerate(items) for node in item.writes}
    needs = [[makers[node] for node in item.reads if node in makers] for item in items]
    readers: dict[fx.Node | None, list[int]] = {}
    effects: list[int] = []
    ready: list[float] = []
    for at, item in enumerate(items):
        if isinstance(item.work, Key):  # A slot changes after its last reader.
            needs[at] += readers.get(graph.inputs.get(item.work), ())
        else:
            for node in item.reads:
                readers.setdefault(node, []).append(at)
            if _has_effects(item.work):
                needs[at] += effects[-1:]
                effects.append(at)
        in_a_pass = isinstance(item.work, fx.Node) and item.work.meta["note"] is not None
        # A sparse gradient is part of its reader, but must not come between a layer's own items.
        delay = 0.5 * (isinstance(item.kind, tuple) and not _LOOKUP_GRADIENTS.isdisjoint(item.kind))
        ready.append(at if in_a_pass else delay + max((ready[x] for x in needs[at]), default=-1))
    places = {node: place for place, node in enumerate(graph.nodes)}
    times: list[tuple[float, int]] = [(len(items), 0)] * len(items)
    for at, item in reversed(list(enumerate(items))):
        if isinstance(item.work, Key):
            times[at] = ready[at], 1 + places.get(graph.outputs[item.work], len(places))
        elif ready[at] == at:
            times[at] = at, 0
        for earlier in needs[at]:
            times[earlier] = min(times[earlier], times[at])
    return [items[at] for at in sorted(range(len(items)), key=times.__getitem__)]
