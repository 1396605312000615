"""The one pass that picks rows, and runs or rewrites a graph with them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch.tracing import Tracer
from tremula.cache import Cache
from tremula.graph import Apply, Graph, Key, Spec, add_call, ancestors, is_view, map_operands, value
from tremula.kernels.builds import require, warn_of
from tremula.kernels.frozen import frozen_nodes
from tremula.kernels.registry import ROWS
from tremula.kernels.rows import Match, Row, Site, Stage
from tremula.toolchain import warn_once

Step = fx.Node | Match
_LEAST_SAVING = 0.0
_LEAST_TOTAL_SAVING = 200e-6
"""A row that saves a graph less than this is not worth the wait for its library."""


@dataclass
class Chooser:
    """Picks the rows for the graphs of one device."""

    device: torch.device
    cache: Cache | None = None
    enabled: bool = True
    chosen: Counter[str] = field(default_factory=Counter)
    """How many matches each row has had."""
    hindered: bool = False
    """Whether a row was passed over because its library could not be built."""
    repeats: int = 1
    """How many layers share the graphs, and so the wait for a row's library."""
    compiled: bool = False
    """Whether the graphs are known to be for Inductor."""
    trains: bool = False
    """Whether they are parts of a training step."""

    @property
    def fuses(self) -> bool:
        """Whether element-wise operators may be joined into the direct back end's passes."""
        return bool(self._rows(Stage.DIRECT)) and not self.compiled

    def choose(self, stage: Stage, site: Site) -> list[Match]:
        rows = self._rows(stage)
        found = {row.name: _worthwhile(row, site, self.repeats) for row in rows}
        rows = self._buildable([row for row in rows if found[row.name]])
        candidates = [(row, match) for row in rows for match in found[row.name]]
        claimed: set[fx.Node] = set()
        matches = {}
        for row, match in sorted(candidates, key=lambda pair: -pair[1].saving):
            operands = set(match.operands)
            inside = ancestors(match.outputs, lambda node: node not in operands) - operands  # noqa: B023
            inside = {node for node in inside if not is_view(node)} | set(match.outputs)
            if claimed.isdisjoint(inside):
                claimed |= inside
                matches[match] = row.name
        if not matches:
            return []
        while isinstance(steps := _order(site.graph, matches), Match):
            del matches[steps]
        live = [step for step in steps if isinstance(step, Match)]
        self.chosen.update(matches[match] for match in live)
        return live

    def rewrite(self, graph: Graph, *stages: Stage, unchanging: Collection[Key] = ()) -> Graph:
        """A routine's graph with the rows of ``stages``."""
        for stage in stages:
            for row in self._rows(stage):
                prepared = row.prepare(graph) if row.prepare else graph
                if prepared is not graph and self._buildable([row]):
                    graph = prepared
            site = Site(graph, frozen=frozen_nodes(graph, unchanging), trains=self.trains)
            if matches := self.choose(stage, site):
                graph = _spliced(graph, matches, self.device)
        return graph

    def _rows(self, stage: Stage) -> list[Row]:
        rows = [r for r in ROWS if r.stage is stage and r.device in (None, self.device.type)]
        return rows if self.enabled else []

    def _buildable(self, rows: Sequence[Row]) -> list[Row]:
        failures = require((each for row in rows for each in row.libraries), self.cache)
        self.hindered |= bool(failures)
        warn_of(failures)
        return [row for row in rows if failures.keys().isdisjoint(row.libraries)]


def _worthwhile(row: Row, site: Site, repeats: int) -> list[Match]:
    try:
        found = list(row.find(site))
    except Exception as error:  # A row only gains speed, so its fault must not stop a program.
        cause = f"The kernel row {row.name!r} failed on this model ({error!r})."
        warn_once(cause, "PyTorch's own operators run in its place. Please report this.")
        return []
    matches = [
        match
        for match in found
        if match.saving > _LEAST_SAVING and not any(x in site.varying for x in match.shared)
    ]
    total = repeats * sum(match.saving for match in matches)
    return matches if total > _LEAST_TOTAL_SAVING or not row.libraries else []


def _order(graph: Graph, matches: Iterable[Match]) -> list[Step] | Match:
    """The steps that are still needed, as near to their old order as can run.

    Two matches can each need a result of the other. Then this returns one, to be given up.
    """
    makers = {node: match for match in matches for node in match.outputs}

    def needs(step: Step) -> list[Step]:
        nodes = step.operands if isinstance(step, Match) else step.all_input_nodes
        return [makers.get(node, node) for node in nodes if node.op != "placeholder"]

    needed: set[Step] = set()
    work = [makers.get(node, node) for node in graph.outputs.values()]
    while work:
        if (step := work.pop()) not in needed:
            needed.add(step)
            work += needs(step)
    # A match runs where its last output did, unless something wants another of them sooner.
    last = {makers.get(node, node): position for position, node in enumerate(graph.nodes)}
    done: dict[Step, None] = {}
    for start in sorted(needed.intersection(last), key=last.__getitem__):
        path = {} if start in done else {start: iter(needs(start))}
        while path:
            step, waiting = next(reversed(path.items()))
            following = next((x for x in waiting if x not in done), None)
            if following is None:
                done[path.popitem()[0]] = None
            elif following in path:
                return next(x for x in reversed(path) if isinstance(x, Match))
            else:
                path[following] = iter(needs(following))
    return list(done)


def steps_of(graph: Graph, matches: Iterable[Match]) -> list[Step]:
    steps = _order(graph, matches)
    assert not isinstance(steps, Match)
    return steps


def run(
    steps: Iterable[Step],
    values: dict[Any, Any],
    apply_match: Callable[[Match, list[Any], list[Any]], Sequence[Any]],
    apply: Apply,
) -> None:
    """Add the steps' results to ``values``. ``apply_match(match, inputs, shared)`` runs a match."""
    for step in steps:
        if isinstance(step, Match):
            given = ([x and values[x] for x in nodes] for nodes in (step.inputs, step.shared))
            values.update(zip(step.outputs, apply_match(step, *given), strict=True))
        else:
            values[step] = apply(step, *map_operands(step, values.__getitem__))


def call_match(match: Match, *operands: Tensor | None) -> Sequence[Tensor]:
    result = match.function(*operands)
    return (result,) if isinstance(result, Tensor) else result


def _spliced(graph: Graph, matches: Sequence[Match], device: torch.device) -> Graph:
    """Only the matches are traced. The other nodes are copied, which is far quicker."""
    tracer = Tracer.continuing(graph, device)

    def copy(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        new = add_call(tracer.graph, node.target, args, kwargs)
        new.meta.update(node.meta)
        return new

    def trace(match: Match, inputs: list[Any], shared: list[Any]) -> list[fx.Node]:
        # New fake tensors, because copies of one node share theirs.
        fakes = {x: tracer.empty(Spec.of(value(x))) for x in filter(None, (*inputs, *shared))}
        for node, fake in fakes.items():
            tracer.bind(fake, node)
        tracer.note = match.outputs[0].meta["note"]
        return [tracer.node(x) for x in call_match(match, *map(fakes.get, (*inputs, *shared)))]

    with tracer.active(gradients=False):
        values = {node: tracer.node(tracer.inputs[key]) for key, node in graph.inputs.items()}
        run(steps_of(graph, matches), values, trace, copy)
        return tracer.finish_at({key: values[node] for key, node in graph.outputs.items()})
