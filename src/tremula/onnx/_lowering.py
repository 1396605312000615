"""Flatten a graph into steps, folding whatever is known at import time.

Nodes with constant inputs run at once. The rest run on meta tensors, which gives their
shapes, and are recorded. Control flow, functions and sequences leave only plain steps
behind, so capture sees a straight line of torch calls and no shape arithmetic.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor

from tremula.errors import TremulaError
from tremula.onnx import _schemas as schemas
from tremula.onnx._dialect import Dialect
from tremula.onnx._errors import ModelError, NotStaticError
from tremula.onnx._limits import MAX_NODES
from tremula.onnx._node import Node, Value
from tremula.onnx._structure import check_nesting, describe, initializers, needed, ordered
from tremula.onnx._table import STANDARD, Row
from tremula.onnx._types import NARROW, from_proto

_ROW_FAILURES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)


@contextlib.contextmanager
def blaming(subject: Callable[[], str]) -> Iterator[None]:
    """Turns what a row or PyTorch raises into an error that names the node."""
    try:
        yield
    except TremulaError as error:
        if error.source is None:  # An empty source says that the message names the node.
            error.source = subject()
        raise
    except _ROW_FAILURES as error:
        raise ModelError(f"Cannot import {subject()}: {error}", source="") from error


@dataclass(eq=False)
class Step:
    row: Row
    node: Node
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...] = ()
    guard: Value | None = None

    def operands(self) -> list[Value]:
        """The values that the step reads at run time."""
        values = [item for index, item in enumerate(self.inputs) if index not in self.row.static]
        return [value for value in (*values, self.guard) if value is not None]

    def run(self, read: Callable[[Value], Tensor]) -> Any:
        """Calls the row with the tensors that ``read`` gives. Returns a tuple of tensors."""
        arguments: list[Any] = [
            value and (value.python if index in self.row.static else read(value))
            for index, value in enumerate(self.inputs)
        ]
        for index, name in self.row.static.items():
            arguments += [None] * (index + 1 - len(arguments))
            if arguments[index] is None:
                arguments[index] = self.node.get(name)
        guard = read(self.guard) if self.guard else None
        node = replace(self.node, operands=self.inputs, tensors=tuple(arguments), guard=guard)
        result = self.row.function(node, *arguments)
        if result is NotImplemented:
            return result
        return (result,) if isinstance(result, Tensor) else tuple(result)


def _shield(node: Node, guard: Tensor, tensor: Tensor) -> Tensor:
    """Selecting, unlike multiplying by zero, also stops a gradient that is NaN."""
    return torch.where(guard, tensor, tensor.detach())


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else None))
    if value is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(value.element_type, value.shape)


def constant_of(proto: onnx.TensorProto | onnx.SparseTensorProto) -> Value:
    element = (proto.values if isinstance(proto, onnx.SparseTensorProto) else proto).data_type
    return Value(from_proto(proto), narrow=element if element in NARROW else None)


class Lowering:
    """The state of one import. Macros build their results with its public methods."""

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
        if name not in self.scope:
            raise ModelError(f"The model has no tensor {name!r}, or no shape was given for it.")
        value = self.scope[name]
        if isinstance(value, ModelError):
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
        local: dict[str, Any] = {
            name: constant_of(proto) for name, proto in initializers(graph).items()
        }
        names = [info.name for info in graph.input]
        unbound = set(names[len(inputs) :]).difference(local)
        if len(inputs) > len(names) or any(name not in self.scope for name in unbound):
            raise ValueError(
                f"its subgraph {graph.name!r} takes {len(names)} inputs, not {len(inputs)}"
            )
        local.update(zip(names, inputs, strict=False))
        with self._inside(node, self.scope.new_child(local), {}):
            return self.nodes(graph.node, [info.name for info in graph.output], node)

    def nodes(
        self, protos: Iterable[onnx.NodeProto], outputs: Sequence[str], parent: Node | None = None
    ) -> list[Any]:
        """Lowers, in the current scope, those nodes that the outputs need."""
        for proto in needed(ordered(list(protos), self.scope), outputs, self.dialect.effects):
            self.node(proto, parent)
        return [self.read(name) for name in outputs]

    def node(self, proto: onnx.NodeProto, parent: Node | None = None) -> None:
        """Lowers one node, and puts its outputs in the current scope."""
        self.visited += 1
        if self.visited > MAX_NODES:
            raise ModelError(
                f"With loops unrolled and functions inlined, the model passes the limit of "
                f"{MAX_NODES:,} nodes at {describe(proto)}."
            )
        inputs = [self.read(name) if name else None for name in proto.input]
        for name, value in zip(proto.input, inputs, strict=True):
            if name in self.kept and isinstance(value, Value) and value.dtype.is_floating_point:
                self._tapped.add(value)  # Even a constant has a gradient, unless it is folded.
        with blaming(lambda: _with_inputs(proto, parent, inputs)):
            results = self._lower(proto, parent, inputs)
            if any(proto.output[len(results) :]):
                raise ValueError(f"it has {len(results)} outputs, not {len(proto.output)}")
        self.scope.update(item for item in zip(proto.output, results, strict=False) if item[0])

    def _lower(
        self, proto: onnx.NodeProto, parent: Node | None, inputs: list[Any]
    ) -> tuple[Any, ...]:
        domain = schemas.domain_of(proto)
        version = self.opsets.get(domain, 0)
        function = self.functions.get(schemas.function_key(proto))
        row = self.dialect.operators.find(domain, proto.op_type, version)
        schema = None if function else schemas.find_schema(domain, proto.op_type, version)
        standard = row is STANDARD.find(domain, proto.op_type, version)
        if standard and not function and not schema:
            raise ValueError(f"opset {version} has no such operator")
        attributes = schemas.read_attributes(proto, schema, strict=standard)
        annotations = dict(parent.annotations) if parent else {}
        annotations.update(item for item in attributes.items() if item[0].startswith("__"))
        node = Node(proto, version, attributes, annotations, self.training, parent)
        if self.dialect.check and not function:
            self.dialect.check(node, inputs)
        if function:
            return self._call(node, function, inputs, function.attribute_proto)
        return self.apply(row, node, inputs) if row else self._expand(node, inputs)

    def _expand(self, node: Node, inputs: Sequence[Any]) -> tuple[Any, ...]:
        schema = schemas.find_schema(schemas.domain_of(node.proto), node.op_type, node.version)
        if not schemas.has_body(schema):
            raise ValueError("this form of the operator is not supported")
        body = schemas.schema_body(schema, node.proto, node.version, list(map(_type_of, inputs)))
        # ONNX wrote the body, so its nodes have their standard meaning in every dialect.
        dialect, self.dialect = self.dialect, replace(self.dialect, operators=STANDARD, check=None)
        try:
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
        given = {item.name: item for item in (*defaults, *node.proto.attribute)}
        local = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        pairs = list(zip(function.output, node.proto.output, strict=False))
        with self._inside(node, ChainMap(local), schemas.opsets_of(function)):
            body = [schemas.bind_attributes(proto, given) for proto in function.node]
            self.nodes(body, [inner for inner, outer in pairs if outer], node)
            return tuple(self.read(inner) if outer else None for inner, outer in pairs)


def _with_inputs(proto: onnx.NodeProto, parent: Node | None, inputs: list[Any]) -> str:
    shapes = ", ".join(
        f"{name!r} {str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        for name, value in zip(proto.input, inputs, strict=True)
        if isinstance(value, Value)
    )
    where = describe(proto) + (f" in {parent}" if parent else "")
    return f"{where} (inputs {shapes})" if shapes else where
