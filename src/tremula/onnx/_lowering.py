"""Flatten a graph into steps, folding whatever is known at import time.

Nodes with constant inputs run at once. The rest run on meta tensors, which gives their
shapes, and are recorded. Control flow, functions and sequences leave only plain steps
behind, so capture sees a straight line of torch calls and no shape arithmetic.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor

from tremula.onnx import _schemas as schemas
from tremula.onnx._dialect import Dialect
from tremula.onnx._errors import LimitError, ModelError, NotStaticError
from tremula.onnx._faults import Faults
from tremula.onnx._limits import MAX_NODES
from tremula.onnx._node import Node, Value, constant_of
from tremula.onnx._step import Step, blaming, with_inputs
from tremula.onnx._structure import check_nesting, describe, initializers, needed, ordered
from tremula.onnx._table import STANDARD, Row


def _shield(node: Node, guard: Tensor, tensor: Tensor) -> Tensor:
    """Selecting, unlike multiplying by zero, also stops a gradient that is NaN."""
    return torch.where(guard, tensor, tensor.detach())


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else None))
    if value is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(value.element_type, value.shape)


class Lowering:
    """The state of one import. Macros build their results with its public methods."""

    eager = False
    """Whether the model runs as it is lowered: every Value is static, and there are no steps."""

    def __init__(
        self,
        opsets: Mapping[str, int],
        functions: schemas.Functions,
        dialect: Dialect,
        training: bool,
    ) -> None:
        self.dialect = dialect
        self.training = training
        self.opsets = {**dialect.opsets, **opsets}
        self.functions = functions
        self.steps: list[Step] = []
        self.scope: ChainMap[str, Any] = ChainMap()
        """Names to a Value, a list of them, None, or an error to raise on first use."""
        self.state: set[Value] = set()
        """The initializers that can be written."""
        self.kept: Collection[str] = ()
        """The tensors whose readers must all go through them, as they may be tapped."""
        self.guard: Value | None = None
        self.visited = 0
        self._faults = Faults()
        self._depth = 0
        self._tapped: set[Value] = set()
        self._shielded: dict[tuple[Value, Value], Value] = {}

    def constant(self, data: Any, dtype: torch.dtype | None = None) -> Value:
        return Value(torch.as_tensor(data, dtype=dtype))

    def static(self, node: Node, value: Value, role: str) -> Any:
        """A value as Python numbers; an error unless it is known at import time."""
        if not value.static:
            raise self.not_static(node, value, role)
        return value.python

    def not_static(self, node: Node, value: Value, role: str) -> NotStaticError:
        sources = value.sources()
        origin = f"the values in {', '.join(map(repr, sources))}" if sources else "run-time values"
        return NotStaticError(
            f"The {role} of {node} depends on {origin}, but shapes and trip counts must be "
            "known when the model is compiled. Make it a constant, or compute it from shapes.",
            source="",
            tensors=sources,
        )

    def read(self, name: str) -> Any:
        try:
            value = self.scope[name]
        except KeyError:
            raise ModelError(
                f"The model has no tensor {name!r}, or no shape was given for it."
            ) from None
        if isinstance(value, Exception):
            raise value
        return value

    def producer(self, value: Value) -> Step | None:
        return next((step for step in reversed(self.steps) if value in step.outputs), None)

    def emit(
        self, function: Callable[..., Any], node: Node, *inputs: Value | None, folds: bool = True
    ) -> Value:
        """The first result of ``function(node, *tensors)``, as a constant or a new step."""
        return self.emit_all(function, node, *inputs, folds=folds)[0]

    def emit_all(
        self, function: Callable[..., Any], node: Node, *inputs: Value | None, folds: bool = True
    ) -> tuple[Value, ...]:
        return self.apply(Row(function, folds=folds), node, inputs)

    def emit_once(
        self, function: Callable[..., Tensor], node: Node, *inputs: Value | None
    ) -> Value:
        """``emit``, for work on weights that later runs should not repeat."""
        if all(value.lasting for value in inputs if value):
            return node.derived(function, *inputs)
        return self.emit(function, node, *inputs)

    def apply(self, row: Row, node: Node, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """All the results of a row, such as the standard one that a dialect's row replaces."""
        if row.macro:
            results = row.function(self, node, *inputs)
        else:
            results = self._record(row, node, tuple(inputs))
        if results is NotImplemented:
            return self._expand(node, inputs)
        return results if isinstance(results, tuple) else (results,)

    def _record(self, row: Row, node: Node, inputs: tuple[Any, ...]) -> Any:
        for index, value in enumerate(inputs):
            if isinstance(value, list):
                raise ValueError(f"input {index} is a sequence, not a tensor")
            if value and not value.static and (row.concrete or index in row.static):
                role = repr(row.static[index]) if index in row.static else "output shape"
                raise self.not_static(node, value, role)
        step = Step(row, replace(node, written=set()), inputs)
        results = self._fold(step)
        if results is None:
            step.inputs = tuple(self._entering(node, value) for value in inputs)
            step.guard = self.guard
            with torch.device("meta"):
                results = step.run(lambda value: value.tensor.to("meta"))
            if results is not NotImplemented:
                results = [tensor.to("meta") for tensor in results]
                self.steps.append(step)
        if results is NotImplemented:
            return results
        first = inputs[0] if inputs else None
        step.outputs = tuple(
            Value(
                tensor,
                narrow=first.narrow if first and first.dtype == tensor.dtype else None,
                parents=tuple(step.operands()) if tensor.is_meta else (),
                guard=step.guard,
            )
            for tensor in results
        )
        return step.outputs

    def _fold(self, step: Step) -> Any:
        if not step.row.folds or not all(value.static for value in step.operands()):
            return None
        if not step.row.concrete and self._tapped.intersection(step.operands()):
            return None
        try:
            return step.run(lambda value: value.tensor)
        except (IndexError, RuntimeError):
            # Under a guard, a bad constant index is an error only if the branch is taken.
            if self.guard is None or step.row.concrete:
                raise
            return None

    def _entering(self, node: Node, value: Value | None) -> Value | None:
        """A value as the current branch sees it: with no gradient unless the branch is taken."""
        guard = self.guard
        if value is None or guard is None or value.static or value.guard is guard:
            return value
        if not value.dtype.is_floating_point or value.dtype.itemsize == 1 or not self.training:
            return value
        if (value, guard) not in self._shielded:
            inner = Value(value.tensor, name=value.name, parents=(value, guard), guard=guard)
            self.steps.append(Step(Row(_shield), node, (guard, value), (inner,)))
            self._shielded[value, guard] = inner
        return self._shielded[value, guard]

    @contextlib.contextmanager
    def only_if(self, node: Node, condition: Value) -> Iterator[None]:
        """Steps inside always run, but cannot fail or pass on gradients unless ``condition``."""
        outer = self.guard
        if not condition.static:
            both = outer and self.emit(lambda _, left, right: left & right, node, outer, condition)
            self.guard = both or condition
        try:
            yield
        finally:
            self.guard = outer

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If something inside is not static, all that was lowered inside is forgotten."""
        count, shielded = len(self.steps), dict(self._shielded)
        try:
            yield
        except NotStaticError:
            del self.steps[count:]
            self._shielded = shielded

    @contextlib.contextmanager
    def _inside(
        self, node: Node, scope: ChainMap[str, Any], opsets: Mapping[str, int]
    ) -> Iterator[None]:
        check_nesting(self._depth + 1, node.proto)
        saved = self.scope, self.opsets, self._depth
        self.scope, self.opsets, self._depth = scope, {**self.opsets, **opsets}, self._depth + 1
        try:
            yield
        finally:
            self.scope, self.opsets, self._depth = saved

    def graph(self, node: Node, graph: onnx.GraphProto, inputs: Sequence[Any]) -> list[Any]:
        """Inlines a subgraph of ``node``, which sees the tensors around it."""
        local: dict[str, Any] = dict(self._initializers(node, graph))
        names = [info.name for info in graph.input]
        unbound = set(names[len(inputs) :]).difference(local)
        if len(inputs) > len(names) or any(name not in self.scope for name in unbound):
            raise ValueError(
                f"its subgraph {graph.name!r} takes {len(names)} inputs, not {len(inputs)}"
            )
        local.update(zip(names, inputs, strict=False))
        with self._inside(node, self.scope.new_child(local), {}):
            return self.nodes(graph.node, [info.name for info in graph.output], node)

    def _initializers(self, node: Node, graph: onnx.GraphProto) -> Mapping[str, Value]:
        return {name: constant_of(proto) for name, proto in initializers(graph).items()}

    def nodes(
        self, protos: Iterable[onnx.NodeProto], outputs: Sequence[str], parent: Node | None = None
    ) -> list[Any]:
        """Lowers, in the current scope, those nodes that the outputs need."""
        order = needed(ordered(list(protos), self.scope), outputs, self.dialect.effects)
        self._faults.each(order, lambda proto: self.node(proto, parent), lambda proto: proto)
        return [self.read(name) for name in outputs]

    def node(self, proto: onnx.NodeProto, parent: Node | None = None) -> None:
        """Lowers one node, and puts its outputs in the current scope."""
        self.count(proto)
        inputs = [self.read(name) if name else None for name in proto.input]
        for name, value in zip(proto.input, inputs, strict=True):
            if name in self.kept and isinstance(value, Value) and value.dtype.is_floating_point:
                self._tapped.add(value)  # Even a constant has a gradient, unless it is folded.
        with blaming(lambda: with_inputs(proto, parent, inputs)):
            node, row = self.resolve(proto, parent)
            if self.dialect.check and schemas.function_key(proto) not in self.functions:
                self.dialect.check(node, inputs)
            self.bind(proto.output, self.apply(row, node, inputs))

    def count(self, proto: onnx.NodeProto) -> None:
        self.visited += 1
        if self.visited > MAX_NODES:
            raise LimitError(
                f"With loops unrolled and functions inlined, the model passes the limit of "
                f"{MAX_NODES:,} nodes at {describe(proto)}."
            )

    def bind(self, names: Sequence[str], results: Sequence[Any]) -> None:
        if len(names) > len(results) and any(names[len(results) :]):
            raise ValueError(f"it has {len(results)} outputs, not {len(names)}")
        local = self.scope.maps[0]
        for name, result in zip(names, results, strict=False):
            if name:
                local[name] = result

    def resolve(self, proto: onnx.NodeProto, parent: Node | None) -> tuple[Node, Row]:
        """A node with its attributes checked and read, and the row that computes it."""
        domain = schemas.domain_of(proto)
        version = self.opsets.get(domain, 0)
        if schemas.function_key(proto) in self.functions:
            row, attributes = _CALL, schemas.read_attributes(proto, None, strict=False)
        else:
            found = self.dialect.operators.find(domain, proto.op_type, version)
            row, attributes = found or _EXPAND, schemas.attributes_of(proto, version, found)
        annotations = dict(parent.annotations) if parent else {}
        annotations.update(item for item in attributes.items() if item[0].startswith("__"))
        return Node(proto, version, attributes, annotations, self.training, parent), row

    def _expand(self, node: Node, inputs: Sequence[Any]) -> tuple[Any, ...]:
        schema = schemas.find_schema(schemas.domain_of(node.proto), node.op_type, node.version)
        if not schemas.has_body(schema):
            raise ValueError("this form of the operator is not supported")
        body = schemas.schema_body(schema, node.proto, node.version, list(map(_type_of, inputs)))
        # ONNX wrote the body, so its nodes have their standard meaning in every dialect.
        dialect, self.dialect = self.dialect, replace(self.dialect, operators=STANDARD, check=None)
        try:
            node = replace(node, memo={})  # The body depends on the inputs' shapes.
            return self._call(node, body, inputs, schemas.default_attributes(schema))
        finally:
            self.dialect = dialect

    def _call(
        self,
        node: Node,
        function: onnx.FunctionProto,
        inputs: Sequence[Any],
        defaults: Iterable[onnx.AttributeProto],
    ) -> tuple[Any, ...]:
        if len(inputs) > len(function.input):
            raise ValueError(f"it takes {len(function.input)} inputs, not {len(inputs)}")
        if "body" not in node.memo:
            given = {item.name: item for item in (*defaults, *node.proto.attribute)}
            node.memo["body"] = [schemas.bind_attributes(proto, given) for proto in function.node]
        local = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        pairs = list(zip(function.output, node.proto.output, strict=False))
        with self._inside(node, ChainMap(local), schemas.opsets_of(function)):
            self.nodes(node.memo["body"], [inner for inner, outer in pairs if outer], node)
            return tuple(self.read(inner) if outer else None for inner, outer in pairs)


def _call_local(lowering: Lowering, node: Node, *inputs: Any) -> tuple[Any, ...]:
    function = lowering.functions[schemas.function_key(node.proto)]
    return lowering._call(node, function, inputs, function.attribute_proto)


_CALL = Row(_call_local, macro=True)
_EXPAND = Row(lambda *_: NotImplemented, macro=True)
