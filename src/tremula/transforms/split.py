"""Splits a graph where it repeats itself, so that alike layers run one routine.

A back end then builds each layer's forward pass once, and its backward pass and update once.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, fx

from tremula.graph import Graph, Key, Spec, new_bytes, value
from tremula.kernels.choice import Chooser
from tremula.kernels.elementwise.recomputation import recomputed
from tremula.kernels.rows import results
from tremula.transforms.calls import all_nodes, inlined
from tremula.transforms.items import has_scheduled, in_order, is_scheduled, items_of, operands_of
from tremula.transforms.layout import Layout
from tremula.transforms.outline import STRIDED
from tremula.transforms.repeats import Part, Stretches, Worth
from tremula.transforms.routine import Routine
from tremula.transforms.schedule import Action, Actions, Ref, Run, rebound

WORTH = Worth(each=30, spared=250, share=1 / 3)
"""Kernels do not reach from one routine into the next, which costs a convolutional network 1%."""
MOST_TINY_OPERATORS, _TINY_BYTES = 3000, 2**18


class _Built(NamedTuple):
    routine: Routine
    keys: list[Key]
    constants: list[Tensor]


class Splitter:
    """Turns a step's graphs into actions. Parts that are alike share a routine, in any of them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._built: dict[Hashable, _Built] = {}
        self._numbers = itertools.count()

    def split(self, name: str, graph: Graph, chooser: Chooser) -> Actions:
        graph = inlined(graph, has_scheduled)
        parts = _parts(graph, self._layout)
        if len(parts) > 1 and chooser.fuses and (lean := recomputed(graph)) is not graph:
            graph, parts = lean, _parts(lean, self._layout)  # No routine will see both passes.
        keys = {node: key for key, node in graph.inputs.items()}
        values = {node: self._value(name) for part in parts for node in part.outputs}
        keys |= values
        copies = Counter(part.signature for part in parts)
        chooser.repeats = max(copies.values(), default=1)
        titles = (f"{name}, part {n}" if len(parts) > 1 else name for n in itertools.count())
        actions: list[Action] = []
        for part in parts:
            if is_scheduled(node := part.items[0].work):
                actions += self._scheduled(name, graph, node, keys, chooser)
                continue
            outputs = {x.work: graph.outputs[x.work] for x in part.items if isinstance(x.work, Key)}
            outputs |= {values[node]: node for node in part.outputs}
            if not outputs:
                continue
            own = [*map(keys.__getitem__, part.inputs), *outputs]
            constants = [graph.constants[key] for key in own if key in graph.constants]
            own = [key for key in own if key not in graph.constants]
            if (built := self._built.get((part.signature, chooser.device))) is None:
                given = {x: values[x] for x in part.inputs if x in values}
                piece = graph.extract(outputs, given) if len(parts) > 1 else graph
                routine = Routine.of(next(titles), piece, chooser, self._layout)
                built = _Built(routine, own, constants)
                self._built[part.signature, chooser.device] = built
                chooser = replace(chooser, chosen=Counter())
            actions.append(_run(built, own, constants))
        return tuple(actions)

    def _scheduled(
        self, name: str, graph: Graph, node: Any, keys: Mapping[Any, Key], chooser: Chooser
    ) -> Actions:
        """Only a routine can read a constant, so one turns those into values first."""
        operands, used = operands_of(node), results(node)
        fixed = {x: self._value(name) for x in operands if keys[x] in graph.constants}
        made = [keys.get(used.get(at)) or self._value(name) for at in range(len(value(node)))]

        def inner(title: str, body: Graph, refs: Mapping[Key, Ref]) -> Actions:
            def change(ref: Ref) -> Ref:
                outer = refs.get(ref.key)
                return ref if outer is None else outer._replace(rows=outer.rows + ref.rows)

            found = self.split(title, body, replace(chooser, chosen=Counter()))
            return tuple(rebound(action, change) for action in found)

        title = f"{name}, {node.target} {next(self._numbers)}"
        read = [Ref(fixed.get(x, keys[x])) for x in operands]
        actions = tuple(node.target.actions(title, read, [*map(Ref, made)], chooser.device, inner))
        if fixed:
            piece = graph.extract({key: x for x, key in fixed.items()})
            return Run(Routine.of(f"{name}, constants", piece, chooser, self._layout)), *actions
        return actions

    def _value(self, name: str) -> Key:
        return Key("value", (name, next(self._numbers)))


def _run(built: _Built, keys: Sequence[Key], constants: Sequence[Tensor]) -> Run:
    here = dict(zip(map(id, built.constants), constants, strict=True))

    def constants_of(routine: Routine | None) -> dict[Key, Tensor]:
        own = routine.graph.constants if routine else {}
        return {key: here[id(x)] for key, x in own.items() if id(x) in here}

    binding = {old: new for old, new in zip(built.keys, keys, strict=True) if old != new}
    routine = built.routine
    return Run(routine, binding, constants_of(routine), constants_of(routine.prelude))


def _is_tiny(graph: Graph) -> bool:
    """Such a graph runs fastest whole, as one C function, and compiles soon enough."""
    nodes = list(itertools.islice(all_nodes(graph), MOST_TINY_OPERATORS + 1))
    return len(nodes) <= MOST_TINY_OPERATORS and all(new_bytes(x) <= _TINY_BYTES for x in nodes)


def _parts(graph: Graph, layout: Layout, outputs_last: bool = False) -> list[Part]:
    keys, unchanging = {node: key for key, node in graph.inputs.items()}, layout.unchanging()

    def describe(node: fx.Node) -> Hashable:
        key = keys.get(node)
        return Spec.of(value(node)), key in unchanging, key in graph.constants

    items = list(items_of(graph, layout))
    if outputs_last:
        items = [x._replace(kind=(x.kind, x.work)) if isinstance(x.work, Key) else x for x in items]
    else:
        items = in_order(graph, items)
    alone = [at for at, item in enumerate(items) if is_scheduled(item.work)]
    worth = Worth(0, math.inf) if graph.uses(STRIDED) or _is_tiny(graph) else WORTH
    parts = Stretches(items, (), describe).parts(worth, alone)
    written: set[fx.Node | None] = set()
    for part in parts:
        if not written.isdisjoint(part.inputs):  # As when two slots swap their values.
            return _parts(graph, layout, outputs_last=True)
        written.update(graph.inputs.get(x.work) for x in part.items if isinstance(x.work, Key))
    return parts
