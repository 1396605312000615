"""Turns a graph's marked loops, and its costly branches, into nodes that hold their bodies."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from tremula.errors import CaptureError
from tremula.graph import (
    Graph,
    Key,
    add_call,
    ancestors,
    descendants,
    namespace_of,
    new_bytes,
    value,
)
from tremula.ops import primitives
from tremula.program import note
from tremula.transforms.control import Branch, Loop

aten = torch.ops.aten
_START, _END = primitives.loop_start.default, primitives.loop_end.default
_SELECT = primitives.select.default
_FEWEST_NODES, _FEWEST_BYTES = 64, 2**20
"""With less than either in its sides, a branch costs more than computing both does."""


def kept_inside(node: Any, training: bool) -> int:
    """The bytes that a loop's or a branch's own nodes take. A backward pass needs every trip's."""
    op = node.target
    if isinstance(op, Loop):
        graphs, trips = [op.body], op.trips if training else 1
    else:
        graphs, trips = list(op.sides) if isinstance(op, Branch) else [], 1
    return trips * sum(new_bytes(n) + kept_inside(n, training) for g in graphs for n in g.nodes)


def nest(graph: Graph) -> Graph:
    if not graph.uses((_START, _SELECT)):
        return graph
    editor = _Editor(graph.extract(graph.outputs))
    for node in editor.graph.nodes:  # An inner loop ends before the outer one does.
        if node.target is _END:
            editor.roll(node)
        elif node.target is _SELECT:
            editor.branch(node)
    graph = editor.finish()
    for start in (node for node in graph.nodes if node.target is _START):
        raise CaptureError(
            "A tensor from inside a loop's body is used, but none of the loop's results is. "
            "Return the tensor from the body.",
            note(start).source,
        )
    return graph


class _Editor:
    """Changes a graph that nobody else has."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._outputs = graph, dict(graph.outputs)
        self._fx = graph.nodes[0].graph

    def finish(self) -> Graph:
        nodes = tuple(node for node in self._fx.nodes if node.op == "call_function")
        return replace(self.graph, nodes=nodes, outputs=self._outputs).extract(self._outputs)

    def roll(self, end: Any) -> None:
        start, carried, items, trips = end.args
        while start.target is not _START:  # The token may have been detached on its way.
            start = start.args[0]
        initial, sequences = start.args
        inside = descendants([start], lambda node: node < end)
        given = {node: Key("operand", node.args[1] - 1) for node in start.users}
        body = sorted(inside - {start} - given.keys())
        # Checks, and tensors that the user's code has kept, leave the body on the side.
        kept = set(self._outputs.values())
        leaks = [n for n in sorted(inside) if n in kept or not n.users.keys() <= {end, *inside}]
        ends = [*carried, *items, *leaks]
        shared = _read_by(body, ends, inside)
        first = len(initial) + len(sequences)
        given |= {node: Key("operand", first + i) for i, node in enumerate(shared)}
        op = Loop(self._extract(ends, given, body), len(initial), len(sequences), trips)
        stacks = [value(node).new_empty(trips, *value(node).shape) for node in leaks]
        loop = self._add(end, [*value(end), *stacks], op, [*initial, *sequences, *shared])
        new = {node: self._result(end, loop, node.args[1]) for node in end.users}
        checks = {node for key, node in self._outputs.items() if key.kind == "check"}
        for at, node in enumerate(leaks, len(carried) + len(items)):
            stack = self._result(end, loop, at)
            if node in checks:  # Any trip may fail.
                new[node] = self._add(end, value(node), aten.amax.default, stack, [0])
            else:
                new[node] = self._add(end, value(node), aten.select.int, stack, 0, -1)
        self._replace({*inside, end}, new)

    def branch(self, select: Any) -> None:
        flag, *sides = select.args
        kept = {flag, *self._outputs.values()}
        regions = [_only_for(select, own, {*kept, *other}) for own, other in (sides, sides[::-1])]
        nodes = [*regions[0], *regions[1]]
        small = len(nodes) < _FEWEST_NODES and sum(map(new_bytes, nodes)) < _FEWEST_BYTES
        if small and not any(isinstance(node.target, Loop | Branch) for node in nodes):
            return
        results = list(select.users)
        ends = [[side[node.args[1]] for node in results] for side in sides]
        operands = _read_by(nodes, [*ends[0], *ends[1]], set(nodes))
        given = {node: Key("operand", i) for i, node in enumerate(operands)}
        graphs = [self._extract(e, given, region) for e, region in zip(ends, regions, strict=True)]
        branch = self._add(select, [*map(value, results)], Branch(graphs), [flag, *operands])
        new = {node: self._result(select, branch, at) for at, node in enumerate(results)}
        self._replace({*nodes, select}, new)

    def _extract(
        self, ends: Sequence[fx.Node], given: dict[fx.Node, Key], nodes: Sequence[fx.Node]
    ) -> Graph:
        outputs = {Key("result", i): node for i, node in enumerate(ends)}
        return Graph((), {}, {}, {}).extract(outputs, given, nodes)

    def _add(self, place: fx.Node, result: Any, op: Any, *args: Any) -> fx.Node:
        with self._fx.inserting_before(place):
            node = add_call(self._fx, op, args, {})
        node.meta.update(place.meta, val=result)
        return node

    def _result(self, place: fx.Node, node: fx.Node, at: int) -> fx.Node:
        return self._add(place, value(node)[at], operator.getitem, node, at)

    def _replace(self, region: set[fx.Node], new: dict[fx.Node, fx.Node]) -> None:
        """Erase ``region``, whose results the ``new`` nodes now give."""
        for old, node in new.items():
            old.replace_all_uses_with(node, lambda user: user not in region)
        self._outputs = {key: new.get(old, old) for key, old in self._outputs.items()}
        for old in sorted({*region, *new}, reverse=True):
            self._fx.erase_node(old)


def _read_by(
    nodes: Sequence[fx.Node], ends: Sequence[fx.Node], inside: Collection[fx.Node]
) -> list[fx.Node]:
    read = [*(x for node in nodes for x in node.all_input_nodes), *ends]
    return [node for node in dict.fromkeys(read) if node not in inside]


def _only_for(select: fx.Node, side: Sequence[fx.Node], kept: Collection[fx.Node]) -> list[fx.Node]:
    """The nodes without effects that nothing needs but one side of ``select``, in order."""
    region = {select}
    for node in sorted(ancestors(side), reverse=True):
        is_control = isinstance(node.target, Loop | Branch) or node.target is _SELECT
        movable = is_control or namespace_of(node) == "aten"
        if node.op == "call_function" and movable and node not in kept:
            region.update([node] if region.issuperset(node.users) else [])
    # An operator with several results moves whole, or not at all.
    parts = [n for n in region if n.target is operator.getitem and n.args[0] not in region]
    return sorted(region.difference([select], parts))
