"""Finds the stretches of a computation that follow one another and differ only in their data."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import fx

from tremula.graph import tensors_in, value

FEWEST_COPIES = 3
_CONTEXT = 8
"""Periods are looked for among the distances at which so many items come again."""
_MOST_PERIODS = 48


class Item(NamedTuple):
    """Work that is never parted, such as a node with the ``getitem`` nodes of its results."""

    kind: Hashable
    """Equal for items that compute the same function of their ``reads``."""
    reads: Sequence[fx.Node]
    writes: Sequence[fx.Node]
    size: int
    """The operators that sharing it would spare."""
    work: Any = None


class Part(NamedTuple):
    items: Sequence[Item]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    signature: Hashable
    """Equal for parts that compute the same outputs from their inputs."""


class Worth(NamedTuple):
    """The fewest operators, in one copy and in all but one, for which sharing pays."""

    each: int
    spared: float
    share: float = 0.0
    """The least part of all the work that the repeats must spare together."""


def spelling(
    nodes: Iterable[fx.Node],
    ends: Iterable[fx.Node],
    reads: list[fx.Node],
    arguments: Callable[[fx.Node], Any] = lambda node: node.args,
) -> Hashable:
    """What ``nodes`` compute for ``ends``, without names. Their operands are added to ``reads``."""
    names = {node: f"operand {number}" for number, node in enumerate(reads)}

    def name(node: fx.Node) -> str:
        if node not in names:
            names[node] = f"operand {len(reads)}"
            reads.append(node)
        return names[node]

    lines: list[Any] = []
    for node in nodes:  # As text, because 1, 1.0 and True are equal, and NaN is not.
        lines += node.target, repr(fx.map_arg((arguments(node), dict(node.kwargs)), name))
        names[node] = f"line {len(lines)}"
    return *lines, *map(name, ends)


class Stretches:
    """A list of items, in an order that can run. ``returned`` is read after them all.

    ``describe`` says what matters of a value where it enters a part, or leaves it.
    """

    def __init__(
        self,
        items: Sequence[Item],
        returned: Collection[fx.Node],
        describe: Callable[[fx.Node], Hashable],
    ) -> None:
        self._items, self._describe = items, describe
        self._last_read = {node: at for at, item in enumerate(items) for node in item.reads}
        self._last_read |= dict.fromkeys(returned, len(items))

    def part(self, start: int, stop: int) -> Part:
        items, inputs, wiring = self._items[start:stop], [], []
        numbers: dict[fx.Node, int] = {}
        for item in items:
            inputs += [node for node in item.reads if node not in numbers]
            wiring += [numbers.setdefault(x, len(numbers)) for x in (*item.reads, *item.writes)]
        outputs = [x for item in items for x in item.writes if self._last_read.get(x, 0) >= stop]
        ends = tuple((numbers[node], self._describe(node)) for node in (*inputs, *outputs))
        return Part(items, inputs, outputs, (tuple(x.kind for x in items), tuple(wiring), ends))

    def parts(self, worth: Worth, alone: Sequence[int] = ()) -> list[Part]:
        """Each copy of a repeat is a part, as is each item in ``alone``, and what lies between."""
        copies = {span: self.part(*span) for span in self._spans(worth)}
        counts = Counter(part.signature for part in copies.values())
        copies = {span: part for span, part in copies.items() if counts[part.signature] > 1}
        sizes = {part.signature: _work(part.items) for part in copies.values()}
        spared = sum(size * (counts[signature] - 1) for signature, size in sizes.items())
        copies = copies if spared >= worth.share * _work(self._items) else {}
        edges = sorted(
            {0, len(self._items), *itertools.chain(*copies, *((x, x + 1) for x in alone))}
        )
        return [copies.get(span) or self.part(*span) for span in itertools.pairwise(edges)]

    def _spans(self, worth: Worth) -> Iterator[tuple[int, int]]:
        """The repeats that spare the most come first, and claim their items."""
        sizes = np.cumsum([0, *(item.size for item in self._items)])
        if sizes[-1] <= worth.spared:
            return
        numbers: dict[Hashable, int] = {}
        kinds = [
            numbers.setdefault((item.kind, *map(_shape, item.writes[:1])), len(numbers))
            for item in self._items
        ]
        found = []
        for start, stop, period in _periodic(kinds):
            each = sizes[start + period] - sizes[start]
            joined = math.ceil(worth.each / each) if 0 < each < worth.each else 1  # Tiny copies.
            period, each = joined * period, joined * each
            found.append((each * ((stop - start) // period - 1), start, stop, period))
        free = np.ones(len(kinds), bool)
        for spared, start, stop, period in sorted(found, key=lambda run: -run[0]):
            start, stop = max(_runs(free[start:stop], start), key=np.ptp, default=(0, 0))
            if spared >= worth.spared and stop - start >= FEWEST_COPIES * period:
                edges = range(self._first_edge(start, stop, period), stop + 1, period)
                free[edges[0] : edges[-1]] = False
                yield from itertools.pairwise(edges)

    def _first_edge(self, start: int, stop: int, period: int) -> int:
        """Copies meet where the least passes from one to the next."""
        window = self._items[start : start + 3 * period]
        readers: dict[fx.Node, list[int]] = {}
        for at, item in enumerate(window):
            for node in item.reads:
                readers.setdefault(node, []).append(at)
        change = np.zeros(len(window) + 1)
        for at, item in enumerate(window):
            for node in item.writes:
                if near := [later for later in readers.get(node, ()) if later <= at + period]:
                    # Kernels join an operator to its one reader, but seldom reach across a fork.
                    cost = sum(x.nbytes for x in tensors_in(value(node))) * (2 + (len(near) == 1))
                    change[at + 1] += cost
                    change[near[-1] + 1] -= cost
        costs = change.cumsum()[period : 2 * period]
        return start + int(np.argmax(costs <= 1.1 * costs.min()))


def _work(items: Iterable[Item]) -> int:
    return sum(max(item.size, 1) for item in items)


def _shape(node: fx.Node) -> Hashable:
    return getattr(value(node), "shape", None)


def _runs(flags: np.ndarray, offset: int = 0) -> list[tuple[int, int]]:
    """The start and the stop of each run of true flags."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)) + offset
    return [(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _periodic(kinds: list[int]) -> Iterator[tuple[int, int, int]]:
    """The start, the stop and the period of the stretches that have several periods."""
    distances: Counter[int] = Counter()
    for width in (1, _CONTEXT):
        seen: dict[Hashable, int] = {}
        for at in range(len(kinds) - width + 1):
            context = tuple(kinds[at : at + width])
            distances[at - seen.get(context, at)] += 1
            seen[context] = at
    del distances[0]
    array = np.array(kinds)
    for period, _ in distances.most_common(_MOST_PERIODS):
        for start, stop in _runs(array[period:] == array[:-period]):
            if stop - start >= (FEWEST_COPIES - 1) * period:
                yield start, stop + period, period
