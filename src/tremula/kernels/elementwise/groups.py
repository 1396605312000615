"""Joins steps into groups that share one loop, in time linear in the graph."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from torch import fx

from tremula.graph import Graph, value
from tremula.kernels.elementwise import walks
from tremula.kernels.elementwise.steps import Step, step_of
from tremula.kernels.elementwise.storage import Storage
from tremula.kernels.elementwise.walks import Walk, compose, extent, inverse, row_length

_MOST_STEPS = 64
_LONGEST_ROW = 8192
"""Several rows must fit in the cache."""
_MOST_TOTALS = 2**16
"""Each thread keeps its own copy of a sum that is not over rows."""
_LEAST_TERMS_OF_A_TOTAL = 4


@dataclass(eq=False)
class Group:
    size: int
    steps: dict[Step, Walk] = field(default_factory=dict)
    """Each with the walk from the group's iterations to its own."""
    values: dict[fx.Node, Walk | None] = field(default_factory=dict)
    """The results. None marks a total, which is known only after the loop."""
    reads: dict[tuple[fx.Node, int], Walk] = field(default_factory=dict)
    """By owner and offset."""
    periods: frozenset[int] = frozenset()
    row: int | None = None
    """The length of the innermost loop, if a step reduces over it and others may use that."""

    def joined(self, placed: Iterable[tuple[Step, Walk | None]]) -> "Group | None":
        """A larger group, if its loop can run these steps too."""
        new = replace(self, steps={**self.steps}, values={**self.values}, reads={**self.reads})
        if not all(place is not None and new._add(step, place) for step, place in placed):
            return None
        periods = sorted({*new.periods, new.row or 1, new.size})
        nested = all(outer % inner == 0 for inner, outer in itertools.pairwise(periods))
        whole_rows = periods[1] >= (new.row or 1)
        return new if nested and whole_rows and len(new.steps) <= _MOST_STEPS else None

    def _add(self, step: Step, place: Walk) -> bool:
        repeats = step.size != self.size
        if repeats and (self.row is None or row_length(place) != self.row):
            return False
        if step.row:
            rows = compose(place, walks.walk_of([(step.size // step.row, 1), (step.row, 0)]))
            if repeats or rows is None or not self._reduces_rows(rows):
                return False
        for owner, offset, own in step.reads:
            walk = compose(place, own)
            if walk is None or (owner in self.values and (offset or self.values[owner] != walk)):
                return False
            self.periods |= walks.periods(walk)
            if owner is not None:
                self.reads[owner, offset] = walk
        for node, own, _, divisor in step.writes:
            walk = compose(place, own)
            if walk is None or (divisor and repeats):
                return False
            self.periods |= walks.periods(walk)
            self.values[node] = walk
            if divisor and extent(walk) < self.size and not self._reduces_rows(walk):
                if extent(walk) > min(_MOST_TOTALS, self.size // _LEAST_TERMS_OF_A_TOTAL):
                    return False
                self.values[node] = None
        self.steps[step] = place
        return True

    def _reduces_rows(self, walk: Walk) -> bool:
        row = row_length(walk)
        if row is None or row > _LONGEST_ROW or self.row not in (None, row):
            return False
        self.row = row
        return True

    def place_of(self, step: Step) -> Walk | None:
        """Where ``step`` would read what the group computes, or reads, at the same iteration."""
        known = [(self.values.get(read.owner), read.walk) for read in step.reads]  # type: ignore[arg-type]
        shared = [(self.reads.get(read[:2]), read.walk) for read in step.reads]  # type: ignore[arg-type]
        for ours, theirs in known + [pair for pair in shared if extent(pair[1]) == self.size]:
            if ours is not None:
                if step.size == self.size:
                    ours, theirs = walks.unrepeated(ours), walks.unrepeated(theirs)
                back = inverse(theirs)
                if back and inverse(walks.unrepeated(ours)) and extent(ours) == step.size:
                    return compose(ours, back)
        return None

    def merged(self, other: "Group", step: Step) -> "Group | None":
        """Both groups in this one's loop, as ``step`` needs them."""
        ours, theirs = self.place_of(step), other.place_of(step)
        back = theirs and inverse(theirs)
        link = compose(ours, back) if ours and back else None
        if link is None:
            return None
        return self.joined((each, compose(link, place)) for each, place in other.steps.items())


class Grouping:
    """A group is open until something outside it reads a result. Then its place in the order is
    fixed, and it takes only steps whose operands are ready by then. So no two need each other."""

    def __init__(self, graph: Graph) -> None:
        self.storage = storage = Storage(graph)
        steps = {node: step_of(storage, node) for node in graph.nodes if storage.owns(node)}
        returned = set(graph.outputs.values())
        for composite in list(filter(None, steps.values())):
            if returned.isdisjoint(composite.inner):
                for node in composite.inner:
                    del steps[node]
            else:
                steps[composite.node] = None
        operands = {
            node: [read.owner for read in step.reads if read.owner]
            if step
            else list(map(storage.owner, node.all_input_nodes))
            for node, step in steps.items()
        }
        self.readers: dict[fx.Node, set[fx.Node | None]] = defaultdict(set)
        """Of each owner. None is the graph's caller."""
        for node, owners in operands.items():
            for owner in owners:
                self.readers[owner].add(node)
        for node in returned:
            self.readers[storage.owner(node)].add(None)
        self.groups: dict[Group, float | None] = {}
        """Each with its place in the order, or None while it is open."""
        self._makers: dict[fx.Node, Group] = {}
        self._last_readers: dict[tuple[fx.Node | None, int], Group] = {}
        self._positions = {node: position for position, node in enumerate(steps)}
        for node, step in steps.items():
            home = self._join(step) if step else None
            for owner in operands[node]:
                self._close(self._makers.get(owner), node, home)

    def _close(self, group: Group | None, reader: fx.Node, home: Group | None) -> None:
        if group is not None and group is not home and self.groups[group] is None:
            self.groups[group] = self._positions[reader] - 0.5

    def _is_open(self, group: Group | None) -> bool:
        return group in self.groups and self.groups[group] is None

    def _join(self, step: Step) -> Group | None:
        makers = [self._makers.get(read.owner) for read in step.reads]  # type: ignore[arg-type]
        siblings = [self._last_readers.get(read[:2]) for read in step.reads]
        candidates = [g for g in dict.fromkeys(makers + siblings) if g and self._is_open(g)]
        if not any(map(self._is_open, makers)):
            for group in filter(None, dict.fromkeys(makers)):
                if self._may_go_back(step, group) and (new := _with(group, step)):
                    return self._replace([group], new, self.groups[group])
        parts: list[Group] = []
        union = new = None
        for group in sorted(candidates, key=lambda group: -group.size):
            larger = union.merged(group, step) if union else group
            if larger and (complete := _with(larger, step)):
                parts.append(group)
                union, new = larger, complete
        new = new or Group(step.size).joined([(step, walks.walk_of([(step.size, 1)]))])
        return new and self._replace(parts, new, None)

    def _may_go_back(self, step: Step, group: Group) -> bool:
        """Whether ``step`` can run as early as a closed group, and spare it a result as large."""
        position, inside = self.groups[group], {each.node for each in (*group.steps, step)}
        owners = {read.owner for read in step.reads if read.owner}
        for owner in owners - group.values.keys():
            maker = self._makers.get(owner)
            ready = self.groups[maker] if maker else self._positions.get(owner, -1)
            if ready is None or position is None or ready >= position:
                return False
        spared = [x for x in owners if x in group.values and self.readers[x] <= inside]
        return _bytes(spared) >= max(_bytes(write.node for write in step.writes), 1)

    def _replace(self, parts: list[Group], new: Group, position: float | None) -> Group:
        for part in parts:
            del self.groups[part]
        self.groups[new] = position
        self._makers.update(dict.fromkeys(new.values, new))
        if position is None:
            whole = [key for key, walk in new.reads.items() if extent(walk) == new.size]
            self._last_readers.update(dict.fromkeys(whole, new))
        return new

    def outputs(self, group: Group) -> list[fx.Node]:
        inside = {step.node for step in group.steps}
        return [node for node in group.values if not self.readers[node] <= inside]


def _with(group: Group, step: Step) -> Group | None:
    return group.joined([(step, group.place_of(step))])


def _bytes(nodes: Iterable[fx.Node]) -> int:
    return sum(value(node).numel() * value(node).itemsize for node in nodes)
