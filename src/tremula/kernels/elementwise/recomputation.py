"""Computes cheap results again for the backward pass, instead of keeping them."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor, fx

from tremula.graph import Graph, add_copy, add_input, new_bytes, value
from tremula.kernels.elementwise.steps import Step, step_of
from tremula.kernels.elementwise.storage import Storage
from tremula.kernels.random_numbers import as_uniform

_LEAST_BYTES = 2**17
_LEAST_WAIT = 12
"""What is allocated while a result waits for its next reader, in multiples of its own size."""
_MOST_STEPS = 8
_WORTH_A_PASS = 2**26
"""A result that only passes read is computed as part of them, which is as quick as reading it.
Any other costs a pass of its own. That pays only if all such results take this many bytes."""
_LEAST_MULTIPLICATIONS = 512
"""That readers do with each element, beside which a pass of its own is cheap."""


class _Recipe(NamedTuple):
    start: int
    """The position of the first reader that gets a new copy."""
    kept: frozenset[fx.Node]
    """What the copy is computed from."""
    steps: int


def _bytes(node: fx.Node) -> int:
    x = value(node)
    return x.numel() * x.itemsize if isinstance(x, Tensor) else 0


class _Planner:
    def __init__(self, graph: Graph, forward: Collection[fx.Node], copies: int) -> None:
        self.storage = storage = Storage(graph)
        self.step = functools.cache(functools.partial(step_of, storage))
        self._nodes, self._outputs = graph.nodes, set(map(storage.owner, graph.outputs.values()))
        self._allocated = list(itertools.accumulate(map(new_bytes, graph.nodes)))
        for position, node in enumerate(graph.nodes if forward else ()):
            self._allocated[position] += 0 if node in forward else 2**62
        self._reads: dict[fx.Node, list[int]] = defaultdict(list)
        for position, node in enumerate(graph.nodes):
            for operand in () if node in storage.views else node.all_input_nodes:
                self._reads[storage.owner(operand)].append(position)
        self.recipes = self._plan(own_passes=True)
        if copies * sum(_bytes(x) for x in self.recipes if not self._is_free(x)) < _WORTH_A_PASS:
            self.recipes = self._plan(own_passes=False)

    def _plan(self, own_passes: bool) -> dict[fx.Node, _Recipe]:
        self.recipes = {}
        for node in self._nodes:
            reads = self._reads.get(node, ())
            if len(reads) < 2 or _bytes(node) < _LEAST_BYTES or node in self._outputs:
                continue
            wait, start = max(
                (self._allocated[later] - self._allocated[earlier], later)
                for earlier, later in itertools.pairwise(reads)
            )
            if wait >= _LEAST_WAIT * _bytes(node) and (recipe := self._recipe(node, start, 0)):
                self.recipes[node] = recipe
                if not (self._is_free(node) or (own_passes and self._is_cheap(node))):
                    del self.recipes[node]
        return self.recipes

    def _late_readers(self, node: fx.Node) -> list[fx.Node]:
        return [self._nodes[at] for at in self._reads[node] if at >= self.recipes[node].start]

    def _is_free(self, node: fx.Node) -> bool:
        return all(map(self.step, self._late_readers(node)))

    def _is_cheap(self, node: fx.Node) -> bool:
        """Takes the readers for weights' gradients, which multiply a row into each element."""
        x = value(node)
        row = max((x.shape[axis] for axis in range(x.dim()) if x.stride(axis) == 1), default=1)
        others = (reader for reader in self._late_readers(node) if not self.step(reader))
        return sum(map(new_bytes, others)) >= _LEAST_MULTIPLICATIONS * row * x.itemsize

    def _maker(self, node: fx.Node) -> Step | None:
        if node.op == "placeholder":
            return None
        step = self.step(node.all_input_nodes[0] if node.target is operator.getitem else node)
        return step if step and step.size == value(node).numel() else None

    def _recipe(self, node: fx.Node, start: int, depth: int) -> _Recipe | None:
        """From what is in memory at ``start`` anyway, or is much smaller than ``node``."""
        step = self._maker(node)
        if step is None or depth == _MOST_STEPS:
            return None
        kept, steps, extra = set(), 1, 0
        for owner in dict.fromkeys(read.owner for read in step.reads if read.owner):
            alive = self._reads[owner][-1] >= start or owner in self._outputs
            alive = (alive and owner not in self.recipes) or owner.op == "placeholder"
            if alive or 16 * _bytes(owner) <= _bytes(node):
                kept.add(owner)
            elif inner := self._recipe(owner, start, depth + 1):
                kept, steps = kept | inner.kept, steps + inner.steps
            else:
                kept.add(owner)
                extra += _bytes(owner)
            if steps > _MOST_STEPS or 2 * extra > _bytes(node):
                return None
        if drawn := as_uniform(node):  # A routine knows a draw only if it sees the whole of it.
            kept.discard(self.storage.owner(drawn.step))
        return _Recipe(start, frozenset(kept), steps)


def recomputed(graph: Graph, forward: Collection[fx.Node] = (), copies: int = 1) -> Graph:
    """Norms' results, activations and dropout masks are the usual ones.

    If the graph is one of ``copies`` layers, the others run between ``forward`` and the rest.
    """
    if not any(_bytes(node) >= _LEAST_BYTES for node in graph.nodes):
        return graph
    planner = _Planner(graph, forward, copies)
    if not planner.recipes:
        return graph
    target, owner_of = fx.Graph(), planner.storage.owner
    new = {node: add_input(target, node) for node in graph.inputs.values()}

    def again(node: fx.Node, recipe: _Recipe, done: dict[fx.Node, fx.Node]) -> fx.Node:
        if owner_of(node) in recipe.kept:
            return new[node]
        if node not in done:
            done[node] = add_copy(target, node, lambda x: again(x, recipe, done))
            done[node].meta["note"] = graph.nodes[recipe.start].meta["note"]
        return done[node]

    # Steps that follow one another will be one pass, and share their copies. Each other operator
    # needs its operand in memory, and leaves it there for the next such reader.
    for_steps: dict[fx.Node, fx.Node] = {}
    for_others: dict[fx.Node, dict[fx.Node, fx.Node]] = defaultdict(dict)
    for position, node in enumerate(graph.nodes):
        operands = {x: new[x] for x in node.all_input_nodes}
        for x in () if node in planner.storage.views else operands:
            recipe = planner.recipes.get(owner_of(x))
            if recipe and position >= recipe.start:
                done = for_steps if planner.step(node) else for_others[owner_of(x)]
                operands[x] = again(x, recipe, done)
        new[node] = add_copy(target, node, operands.__getitem__)
        if for_steps and new_bytes(node) and not planner.step(node):
            for_steps = {}
    return Graph(
        tuple(node for node in target.nodes if node.op != "placeholder"),
        {key: new[node] for key, node in graph.inputs.items()},
        {key: new[node] for key, node in graph.outputs.items()},
        graph.constants,
    )
