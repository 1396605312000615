"""Replays a graph's operators under a tracer, so that they become one functional graph."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from popart._internal.foresight import EFFECTS, Access, Foresight, Survey
from popart._internal.ir import Graph, Op, Tensor
from popart._internal.ir.op import IfOp, LoopOp, TransferOp
from popart._internal.ir.tensor import RemoteBuffer
from popart._internal.rolling import passage
from popart._internal.tables import Table, as_tensor
from popart._internal.types import is_known
from popart._internal.walk import Value, Walk, as_offset
from tremula._torch.tracing import Tracer, real_tensors
from tremula.graph import Key, Spec
from tremula.ops import host_call, primitives
from tremula.ops.control import guard, only_if
from tremula.program import Note

TOKEN = Spec((), torch.int32)
_FEW_OPERATORS = 200
"""A loop of no more, in all its trips, is unrolled."""
_MOST_OPERATORS = 25_000
"""So is one of no more that goes through layers' weights, which then stay where they are."""


class Replay(Walk):
    def __init__(self, tracer: Tracer, tables: dict[Hashable, Table], checks: bool) -> None:
        super().__init__()
        self.tables, self._tracer, self._checks = tables, tracer, checks
        self.assumptions: dict[Key, torch.Tensor] = {}
        self._foresight = Foresight(self.schedule)
        self._size = functools.cache(self._count_operators)

    def step(self, op: Op, values: list[Value]) -> tuple[list[Value], dict[int, Value]]:
        with self._tracer.noting(Note(source=op.settings.source)):
            if op.meaning.effect:
                self._call_host(op.meaning.effect, values)
            if op.meaning.requirement and self._checks:
                self._require(*op.meaning.requirement, values)
            return super().step(op, values)

    def apply(self, op: Op, values: list[Value]) -> list[Value]:
        return op.compute(values)

    def restore(self, view: Op, new: Value, olds: list[Value]) -> Sequence[Value]:
        assert view.meaning.restore is not None
        return view.meaning.restore(new, *olds)

    def fitted(self, value: Value, tensor: Tensor) -> Value:
        if value is None or is_known(value):
            return super().fitted(value, tensor)
        shape = tensor.info.shape()
        return value if list(value.shape) == shape else value.reshape(shape)

    def transfer(self, op: TransferOp, value: Value, offset: Value) -> list[Value]:
        table, known = self.tables[op.table], as_offset(offset)
        if isinstance(op.table, RemoteBuffer) and not 0 <= (known or 0) < op.table.entries:
            raise op.refusal(
                f"Offset {known} is out of range: the remote buffer has {op.table.entries} entries."
            )
        offset = offset if known is None else known
        if not op.stores:
            return [table.load(offset)]
        table.store(offset, self._tracer.constant(value) if is_known(value) else value)
        return []

    def loop(self, op: LoopOp, values: list[Value]) -> list[Value]:
        total = op.trips * self._size(op.callee)
        if op.trips > 2 and total > _FEW_OPERATORS:
            survey = self._foresight.survey(op, values)
            layered = survey.every is not None and any(
                isinstance(x.table, RemoteBuffer) and x.table.variables and x.offset is None
                for x in survey.trip
            )
            if not layered or total > _MOST_OPERATORS:
                return self._roll(op, values, survey)
        for _ in range(op.trips):
            values = self.trip(op, values)
        return values

    def _roll(self, op: LoopOp, values: list[Value], survey: Survey) -> list[Value]:
        every = _by_table(survey.every or [])
        passages = {
            key: passage(self.tables[key], trip, every[key], op.trips)
            for key, trip in _by_table(survey.trip).items()
        }
        own = [values[index] for index in survey.varying]
        carried = [*own, *(x for way in passages.values() for x in way.carried)]
        sequences = [x for way in passages.values() for x in way.sequences]
        token, *inside = primitives.loop_start(carried, sequences or [torch.empty(op.trips, 0)])

        given, rows, outer = iter(inside), iter(inside[len(carried) :]), self.tables
        starts = dict(zip(survey.varying, given, strict=False))
        self.tables = outer | {
            key: way.enter(_take(given, way.carried), _take(rows, way.sequences))
            for key, way in passages.items()
        }
        news = self.trip(op, [starts.get(index, x) for index, x in enumerate(values)])
        left = [way.leave(self.tables[key]) for key, way in passages.items()]
        ends = [*(news[index] for index in survey.varying), *(x for xs, _ in left for x in xs)]
        items = [x for _, xs in left for x in xs]
        results = primitives.loop_end(token, ends, items, op.trips) if ends or items else []

        given, stacked, self.tables = iter(results), iter(results[len(ends) :]), outer
        finals = dict(zip(survey.varying, given, strict=False))
        for way, (_, own) in zip(passages.values(), left, strict=True):
            way.finish(_take(given, way.carried), _take(stacked, own))
        return [x if is_known(x) else finals.get(i, values[i]) for i, x in enumerate(survey.ends)]

    def either(self, op: IfOp, condition: Value, inputs: list[list[Value]]) -> list[Value]:
        taken, before, sides = condition.reshape(()) != 0, self.tables, []
        for flag, graph, values in zip((taken, ~taken), op.branches, inputs, strict=True):
            self.tables = {key: table.copy() for key, table in before.items()}
            with only_if(flag):
                outputs = self.call(graph, values)[0]
            sides.append(([self.fitted(outputs[i], t) for i, t in op.outputs.items()], self.tables))
        (then, first), (otherwise, second) = sides
        self.tables = {key: _merged(taken, first[key], second[key]) for key in before}
        return primitives.select(taken, then, otherwise) if then else []

    def _call_host(self, effect: Any, values: list[Value]) -> None:
        def run(token: torch.Tensor, *inputs: torch.Tensor) -> list[torch.Tensor]:
            effect(*inputs)
            return [token]

        table = self.tables[EFFECTS]
        table.store(0, host_call(run, [table.load(0), *values], [TOKEN])[0])

    def _require(self, test: Any, message: str, values: list[Value]) -> None:
        with real_tensors():
            if is_known(values[-1]) and test(values[-1]):
                return
        holds, taken = test(values[-1]), guard()
        key = Key("assumption", (len(self.assumptions), message))
        self.assumptions[key] = holds if taken is None else holds | ~taken

    def _count_operators(self, graph: Graph) -> int:
        called = (other for op in graph.ops.values() for other in op.getCalledGraphs())
        return len(graph.ops) + sum(map(self._size, called))


def _take(source: Iterator[torch.Tensor], like: Sequence[object]) -> list[torch.Tensor]:
    return list(itertools.islice(source, len(like)))


def _by_table(accesses: Sequence[Access]) -> dict[Hashable, list[Access]]:
    tables = collections.defaultdict(list)
    for access in accesses:
        tables[access.table].append(access)
    return tables


def _merged(taken: torch.Tensor, then: Table, otherwise: Table) -> Table:
    def choose(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return primitives.select(taken, [first], [second])[0]

    if then.base is otherwise.base:
        for at in sorted(then.rows.keys() | otherwise.rows.keys()):
            if then.rows.get(at) is not otherwise.rows.get(at):
                then.rows[at] = choose(then.entry(at), otherwise.entry(at))
    else:
        then.replace(choose(then.whole(), otherwise.whole()))
    first, second = then.cursor, otherwise.cursor
    known = isinstance(first, int) and isinstance(second, int)
    if (
        first is not None
        and second is not None
        and (first != second if known else first is not second)
    ):
        then.cursor = choose(as_tensor(first), as_tensor(second))
    return then
