"""Goes through a graph in order, and keeps track of which tensors share their memory.

A value is a real tensor if it follows from constants. What the others are is up to the subclass.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

from popart._errors import popart_exception
from popart._internal.ir import Graph, Op, Tensor
from popart._internal.ir.op import CallOp, IfOp, LoopOp, TransferOp
from popart._internal.types import is_known
from tremula._torch.tracing import real_tensors
from tremula.errors import describe_source

Value = Any
_MOST_KNOWN = 256
"""Larger results of constants are left to the engine, which also computes them only once."""


class Cell:
    def __init__(self, value: Value) -> None:
        self._value = value

    def read(self) -> Value:
        return self._value

    def write(self, value: Value) -> None:
        self._value = value


class _View(Cell):
    def __init__(self, walk: "Walk", op: Op, sources: Sequence[Cell]) -> None:
        self._walk, self._op, self._sources = walk, op, sources
        self._seen: list[Value] = [None] * len(sources)

    def read(self) -> Value:
        values = [source.read() for source in self._sources]
        if any(new is not old for new, old in zip(values, self._seen, strict=True)):
            self._seen, self._value = values, self._walk.compute(self._op, values)[0]
        return self._value

    def write(self, value: Value) -> None:
        olds = [source.read() for source in self._sources]
        news = self._walk.restore(self._op, value, olds)
        for source, new in zip(self._sources, news, strict=True):
            source.write(new)
        self._seen, self._value = [source.read() for source in self._sources], value


class Walk(abc.ABC):
    def __init__(self, schedule: Callable[[Graph], list[Op]] | None = None) -> None:
        self.schedule = schedule or functools.cache(Graph.getOpSchedule)

    @abc.abstractmethod
    def apply(self, op: Op, values: list[Value]) -> list[Value]:
        """An operator that is not folded."""

    @abc.abstractmethod
    def restore(self, view: Op, new: Value, olds: list[Value]) -> Sequence[Value]:
        """A view's inputs, after a write to its output."""

    @abc.abstractmethod
    def transfer(self, op: TransferOp, value: Value, offset: Value) -> list[Value]: ...

    @abc.abstractmethod
    def loop(self, op: LoopOp, values: list[Value]) -> list[Value]:
        """The loop's inputs after its last trip."""

    @abc.abstractmethod
    def either(self, op: IfOp, condition: Value, inputs: list[list[Value]]) -> list[Value]:
        """A branch whose condition is not known."""

    def fitted(self, value: Value, tensor: Tensor) -> Value:
        """A copy between graphs keeps the elements, and takes the shape of its target."""
        if not is_known(value) or list(value.shape) == tensor.info.shape():
            return value
        with real_tensors():
            return value.reshape(tensor.info.shape())

    def compute(self, op: Op, values: list[Value]) -> list[Value]:
        known = op.meaning.folds and all(map(is_known, values))
        if known and all(info.nelms() <= _MOST_KNOWN for info in op.results):
            try:
                with real_tensors():
                    return op.compute(values)
            except (RuntimeError, IndexError):
                pass  # A bad index, say. That is an error only if the operator comes to run.
        return self.apply(op, values)

    def call(self, graph: Graph, values: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """The graph's outputs, and its inputs as it leaves them: None for those it left alone."""
        given = [self.fitted(x, t) for x, t in zip(values, graph.inputs, strict=True)]
        cells = {tensor: Cell(x) for tensor, x in zip(graph.inputs, given, strict=True)}
        self.run(self.schedule(graph), cells)
        ends = [cells[tensor].read() for tensor in graph.inputs]
        changed = [None if new is old else new for new, old in zip(ends, given, strict=True)]
        return [_cell(cells, tensor).read() for tensor in graph.outputs], changed

    def trip(self, op: LoopOp, values: Sequence[Value]) -> list[Value]:
        outputs, changed = self.call(op.callee, [*[None] * op.FIRST, *values])
        news = [*outputs[op.skipped :], *changed[op.FIRST + len(outputs) - op.skipped :]]
        return [
            old if new is None else self.fitted(new, op.inputs[index])
            for index, (new, old) in enumerate(zip(news, values, strict=True), op.FIRST)
        ]

    def run(self, ops: Sequence[Op], cells: dict[Tensor, Cell]) -> None:
        for op in ops:
            sources = {index: _cell(cells, t, op) for index, t in op.getInputIndexMap().items()}
            if op.meaning.restore:
                cells[op.outputs[0]] = _View(self, op, list(sources.values()))
                continue
            results, changes = self.step(op, [source.read() for source in sources.values()])
            for index, value in changes.items():
                sources[index].write(self.fitted(value, op.inputs[index]))
            for index, tensor in op.outputs.items():
                alias = op.meaning.in_place and index == 0
                cells[tensor] = sources[0] if alias else Cell(self.fitted(results[index], tensor))

    def step(self, op: Op, values: list[Value]) -> tuple[list[Value], dict[int, Value]]:
        """An operator's results, and the new values of the inputs that it changes."""
        if isinstance(op, CallOp):
            _require_inputs(op, values, len(op.callee.inputs))
            results, changed = self.call(op.callee, values)
            return results, {i: changed[i] for i in sorted(op.modified) if changed[i] is not None}
        if isinstance(op, LoopOp):
            _require_inputs(op, values, len(op.callee.inputs) - op.FIRST)
            results = self.loop(op, values)
            ends = ((index, index - op.FIRST) for index in sorted(op.modified))
            return results, {i: results[at] for i, at in ends if results[at] is not values[at]}
        if isinstance(op, IfOp):
            _require_inputs(op, values, op.spans[1].stop)
            inputs = [[values[index] for index in span] for span in op.spans]
            if not is_known(values[0]):
                return self.either(op, values[0], inputs), {}
            with real_tensors():
                side = int(not values[0])
            return self.call(op.branches[side], inputs[side])[0], {}
        if isinstance(op, TransferOp):
            results = self.transfer(op, values[0], values[1] if len(values) > 1 else None)
        else:
            results = self.compute(op, values)
        changes = {0: results[0]} if op.meaning.in_place else {}
        if op.meaning.also_written is not None:
            changes[op.meaning.also_written] = results[-1]
        return results, changes


def as_offset(value: Value) -> int | None:
    if not is_known(value):
        return None
    with real_tensors():
        return int(value)


def _require_inputs(op: Op, values: Sequence[Value], count: int) -> None:
    if len(values) != count:
        raise op.refusal(
            f"{op.opType()} is given {len(values)} inputs, but its graph has {count}. Add all of a "
            "graph's inputs before calling it."
        )


def _cell(cells: dict[Tensor, Cell], tensor: Tensor, reader: Op | None = None) -> Cell:
    if tensor not in cells:
        if tensor.kind != "Const":
            remote = " It is remote: read it with remote_load." * (tensor.kind == "Variable")
            raise popart_exception(
                f"The tensor {tensor.id} is used, but nothing gives it a value.{remote}"
                + describe_source(reader.settings.source if reader else None)
            )
        cells[tensor] = Cell(tensor.constant)
    return cells[tensor]
