"""Finds what changes from one trip of a loop to the next, and which entries each trip touches.

Only constants are followed, which is enough for the counters that address remote buffers.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from popart._internal.ir import Graph, Op
from popart._internal.ir.op import IfOp, LoopOp, TransferOp
from popart._internal.ir.tensor import RemoteBuffer
from popart._internal.types import is_float, is_known
from popart._internal.walk import Value, Walk, as_offset
from tremula._torch.tracing import real_tensors

EFFECTS = "effects"
"""A table of one entry, which calls to the host read and write so that they keep their order."""


class Access(NamedTuple):
    table: Hashable
    stores: bool
    offset: int | None
    certain: bool = True
    """False in a branch."""


class Survey(NamedTuple):
    varying: list[int]
    """The positions of the values that a trip changes."""
    trip: list[Access]
    """Of any trip: an offset that differs between them is None."""
    every: list[Access] | None
    """Of all trips in turn, if that tells more."""
    ends: list[Value]
    """The values after the last trip."""


def _unknown(count: int) -> list[Value]:
    return [object() for _ in range(count)]


def _same(first: Value, second: Value) -> bool:
    return first is second or (is_known(first) and is_known(second) and torch.equal(first, second))


class Foresight(Walk):
    def __init__(self, schedule: Callable[[Graph], list[Op]]) -> None:
        super().__init__(schedule)
        self._log: list[Access] = []
        self._certain = True
        self._matters = functools.cache(_matters)

    def survey(self, op: LoopOp, values: Sequence[Value]) -> Survey:
        with real_tensors():
            steady, varying = list(values), set[int]()
            while True:
                news, trip = self._logged(op, steady, 1)
                changed = {i for i, x in enumerate(news) if not _same(x, steady[i])} - varying
                varying |= changed
                learnt = any(is_known(steady[index]) for index in changed)
                steady = [object() if i in changed else x for i, x in enumerate(steady)]
                if not learnt:
                    break
            counts = any(is_known(values[i]) and not values[i].is_floating_point() for i in varying)
            if not counts or not any(isinstance(x.table, RemoteBuffer) for x in trip):
                return Survey(sorted(varying), trip, None, steady)
            ends, every = self._logged(op, list(values), op.trips)
            return Survey(sorted(varying), trip, every, ends)

    def _logged(
        self, op: LoopOp, values: list[Value], trips: int
    ) -> tuple[list[Value], list[Access]]:
        outer, self._log = self._log, []
        for _ in range(trips):
            values = self.trip(op, values)
        own, self._log = self._log, outer
        return values, own

    def call(self, graph: Graph, values: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        if (written := self._matters(graph)) is None:
            return super().call(graph, values)
        passed = dict(zip(graph.inputs, values, strict=True))
        outputs = [
            passed[t] if t in passed and t not in written else object() for t in graph.outputs
        ]
        return outputs, [object() if tensor in written else None for tensor in graph.inputs]

    def step(self, op: Op, values: list[Value]) -> tuple[list[Value], dict[int, Value]]:
        if op.meaning.effect:
            self._log += [Access(EFFECTS, stores, 0, self._certain) for stores in (False, True)]
        return super().step(op, values)

    def apply(self, op: Op, values: list[Value]) -> list[Value]:
        return _unknown(len(op.results) + 1)

    def restore(self, view: Op, new: Value, olds: list[Value]) -> Sequence[Value]:
        return _unknown(len(olds))

    def transfer(self, op: TransferOp, value: Value, offset: Value) -> list[Value]:
        self._log.append(Access(op.table, op.stores, as_offset(offset), self._certain))
        return _unknown(1)

    def loop(self, op: LoopOp, values: list[Value]) -> list[Value]:
        if not op.trips:
            return values
        survey = self.survey(op, values)
        self._log += survey.every or survey.trip * op.trips
        return survey.ends

    def either(self, op: IfOp, condition: Value, inputs: list[list[Value]]) -> list[Value]:
        outer, self._certain = self._certain, False
        for graph, values in zip(op.branches, inputs, strict=True):
            self.call(graph, values)
        self._certain = outer
        return _unknown(len(op.outputs))


def _matters(graph: Graph) -> set[object] | None:
    """The inputs that a graph writes, or None if its transfers or integers call for a look."""
    ops = (op for inner in graph.reachable() for op in inner.ops.values())
    if any(isinstance(op, TransferOp) or op.meaning.effect for op in ops):
        return None
    written = {tensor for tensor in graph.inputs if tensor.is_written()}
    return set(written) if all(is_float(t.info) for t in (*written, *graph.outputs)) else None
