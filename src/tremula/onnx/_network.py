"""A model that runs many times, with shapes that may differ each time.

A run is a lowering in which every value is a constant, so all of it folds: shapes, branches
and trip counts may depend on data, and autograd sees ordinary torch calls. What does not depend
on the inputs (the order of nodes, their attributes, work on frozen weights) is done once, and
serves the runs and the static Graphs of all shapes.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import torch

from tremula.errors import InputError
from tremula.onnx import _schemas as schemas
from tremula.onnx._dialect import Dialect
from tremula.onnx._errors import ModelError
from tremula.onnx._importer import Graph, lower_nodes
from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value
from tremula.onnx._step import Step, blaming, with_inputs
from tremula.onnx._structure import describe, initializers, needed, ordered, reads, subgraphs
from tremula.onnx._table import Row

CPU = torch.device("cpu")
_TENSOR = operator.attrgetter("tensor")


@dataclass(eq=False)
class _Call:
    node: Node
    row: Row
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    last_reads: list[str]
    may_last: bool
    """Whether lasting inputs would give lasting results."""
    known: tuple[list[Any], tuple[Any, ...]] | None = None
    """Such inputs, and their results."""


@dataclass(eq=False)
class Network:
    model: onnx.ModelProto
    """Checked already. Its initializers' data is not read."""
    frozen: Mapping[str, Value]
    outputs: Sequence[str]
    device: torch.device = CPU
    dialect: Dialect = field(default_factory=Dialect)
    training: bool = False
    widens: bool = False
    """Runs hold half-precision values as float32, as the engine does on a CPU."""

    def __post_init__(self) -> None:
        self.converts = self.widens or self.device != CPU
        self.frozen = {name: self.lasting(value) for name, value in self.frozen.items()}
        self.opsets = schemas.opsets_of(self.model)
        self.functions = schemas.functions_of(self.model.functions)
        self.memo: dict[Any, Any] = {}
        self._nodes = list(self.model.graph.node)

    def run(self, inputs: Mapping[str, Any]) -> tuple[list[Any], Work]:
        """The outputs' Values, from those of the inputs and of the other initializers."""
        run = _Run(self, {name: self.converted(x) for name, x in inputs.items()}, eager=True)
        with contextlib.nullcontext() if self.device == CPU else self.device:
            return run.nodes(self._nodes, self.outputs), run.work

    def lower(self, inputs: Mapping[str, Any], state: Mapping[str, Value]) -> Graph:
        """The static Graph. ``inputs`` has placeholders and constants, and ``state`` the former."""
        variables = {n: x for n, x in inputs.items() if isinstance(x, Value) and not x.static}
        initial = {name: value.tensor for name, value in state.items()}
        run = _Run(self, {**inputs, **state}, eager=False)
        return lower_nodes(run, self._nodes, variables, initial, self.outputs)

    def converted(self, item: Any) -> Any:
        """A Value, or a sequence of them, on the device and in the type that runs use."""
        if isinstance(item, list) and self.converts:
            return [self.converted(value) for value in item]
        if not self.converts or not isinstance(item, Value):
            return item
        if self.widens and item.dtype in (torch.float16, torch.bfloat16):
            return Value(item.tensor.float(), item.element_type)
        moved = item.tensor.to(self.device)
        return item if moved is item.tensor else Value(moved, item.narrow)

    def lasting(self, value: Value) -> Value:
        value = self.converted(value)
        value.lasting = True
        return value


@dataclass
class Work:
    """What a run did."""

    calls: int = 0
    bytes: int = 0


def _are_lasting(inputs: Iterable[Any]) -> bool:
    for x in inputs:  # noqa: SIM110 (A generator costs as much as a small operator.)
        if x is not None and not getattr(x, "lasting", False):
            return False
    return True


class _Run(Lowering):
    def __init__(self, network: Network, given: Mapping[str, Any], eager: bool) -> None:
        super().__init__(network.opsets, network.functions, network.dialect, network.training)
        self.eager, self.work = eager, Work()
        self._network, self._draws = network, 0
        for info in network.model.graph.input:
            if info.name not in given and info.name not in network.frozen:
                self.scope[info.name] = InputError(f"Input {info.name!r} is missing.")
        self.scope.maps[0].update({**network.frozen, **given})

    def nodes(
        self, protos: Iterable[onnx.NodeProto], outputs: Sequence[str], parent: Node | None = None
    ) -> list[Any]:
        memo, key = (parent or self._network).memo, ("calls", id(protos))
        if key not in memo:  # Holding the nodes keeps their id from being used again.
            memo[key] = protos, self._calls(protos, outputs, parent)
        local = self.scope.maps[0]

        def lower(call: _Call) -> None:
            if not self.eager:
                self.count(call.node.proto)
            inputs = [
                x if type(x := local.get(name)) is Value else self.read(name) if name else None
                for name in call.inputs
            ]
            try:
                self.bind(call.outputs, self._results(call, inputs))
            except Exception as error:
                self._blame(error, with_inputs(call.node.proto, parent, inputs))
            for name in call.last_reads:
                del local[name]

        self._faults.each(memo[key][1], lower, lambda call: call.node.proto)
        return [self.read(name) for name in outputs]

    def _calls(
        self, protos: Iterable[onnx.NodeProto], outputs: Sequence[str], parent: Node | None
    ) -> list[_Call]:
        unread = initializers(self._network.model.graph)  # No output needs some of them.
        order = needed(ordered(list(protos), {*self.scope, *unread}), outputs)
        passing = {name for proto in order for name in proto.output if name}.difference(outputs)
        calls = []
        for proto in reversed(order):
            if self.eager:  # A run may take any number of trips, but not keep any number of calls.
                self.count(proto)
            last_reads = passing.intersection((*reads(proto), *proto.output))
            passing -= last_reads
            with blaming(lambda proto=proto: describe(proto)):  # type: ignore[misc]
                node, row = self.resolve(proto, parent)
            names = tuple(proto.input), tuple(proto.output)
            calls.append(_Call(node, row, *names, list(last_reads), not subgraphs(proto)))
        return calls[::-1]

    def _results(self, call: _Call, inputs: list[Any]) -> tuple[Any, ...]:
        if call.known is not None and call.known[0] == inputs:
            return call.known[1]
        network = self._network
        if call.may_last and _are_lasting(inputs):
            draws = self._draws
            # The results outlive the modes that the caller happens to be in.
            with torch.inference_mode(False), torch.autocast(network.device.type, enabled=False):
                results = self.apply(call.row, call.node, inputs)
                if self._draws == draws and all(isinstance(x, Value) and x.static for x in results):
                    call.known = inputs, tuple(map(network.lasting, results))
                    return call.known[1]
        else:
            results = self.apply(call.row, call.node, inputs)
        return tuple(map(network.converted, results)) if network.converts else results

    def _record(self, row: Row, node: Node, inputs: tuple[Any, ...]) -> Any:
        self._draws += not row.folds
        if not self.eager:
            return super()._record(row, node, inputs)
        narrowed = False
        for value in inputs:
            if isinstance(value, list):
                raise ValueError("an input is a sequence, not a tensor")
            if value and value.narrow:
                narrowed = True
        tensors = Step(row, node, inputs).run(_TENSOR)
        if tensors is NotImplemented:
            return tensors
        self.work.calls += 1
        for tensor in tensors:
            self.work.bytes += tensor.nbytes
        if not narrowed:
            return tuple(map(Value, tensors))
        # A result has the ONNX type of the first operand that is held in the same way.
        typed = inputs[2:] if node.op_type == "OneHot" else inputs
        narrow = {value.dtype: value.narrow for value in reversed(typed) if value}
        return tuple(Value(x, narrow.get(x.dtype)) for x in tensors)

    def _initializers(self, node: Node, graph: onnx.GraphProto) -> Mapping[str, Value]:
        key = "initializers", id(graph)
        if key not in node.memo:
            with torch.inference_mode(False):
                found = super()._initializers(node, graph).items()
                node.memo[key] = graph, {n: self._network.lasting(x) for n, x in found}
        return node.memo[key][1]

    def _blame(self, error: Exception, subject: str) -> None:
        bad_data = isinstance(error, IndexError) or any(
            text in str(error) for text in ("out of bounds", "ZeroDivisionError")
        )
        if self.eager and bad_data and not isinstance(error, ModelError | InputError):
            raise InputError(f"Cannot run {subject}: {error}", source="") from error
        with blaming(lambda: subject, "run" if self.eager else "import"):
            raise error
