"""Builder methods that add one node, made from a description of their parameters."""

from __future__ import annotations

import inspect
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from popart._builder.graph import Graph
from popart._errors import popart_exception
from popart._tensor_info import ONNX_TYPES, to_data_type

REQUIRED = inspect.Parameter.empty
MOST_OUTPUTS = 100_000


@dataclass(frozen=True)
class Kind:
    """A type of argument. ``convert`` raises TypeError for a value that is not of it."""

    label: str
    convert: Callable[[Any], Any]
    stored: Any = None
    """The type of the ONNX attribute that holds it."""


def _text(value: Any) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError(f"{value!r} is not a string")
    return value if isinstance(value, str) else value.decode()


def _integer(value: Any) -> int:
    return int(value) if isinstance(value, np.bool_) else int(operator.index(value))


def _number(value: Any) -> float:
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) not in ((), (1,)):
        raise TypeError(f"{value!r} is not a number")
    return float(value.item() if hasattr(value, "item") else value)


def _graph(value: Any) -> onnx.GraphProto:
    if not isinstance(getattr(value, "_graph", None), Graph):
        raise TypeError(f"{value!r} is not a Builder")
    return value._graph.proto


def debug_name(context: Any) -> str:
    return context.getPathName() if hasattr(context, "getPathName") else _text(context)


def array_of(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind in "OUS":
        raise TypeError(f"expected an array of numbers, not {type(value).__name__}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def list_of(kind: Kind, stored: Any = None) -> Kind:
    def convert(values: Any) -> list[Any]:
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError(f"{values!r} is not a list")
        return [kind.convert(value) for value in values]

    return Kind(f"list[{kind.label}]", convert, stored)


INT = Kind("int", _integer, AttributeProto.INT)
FLOAT = Kind("float", _number, AttributeProto.FLOAT)
STRING = Kind("str", _text, AttributeProto.STRING)
INTS = list_of(INT, AttributeProto.INTS)
FLOATS = list_of(FLOAT, AttributeProto.FLOATS)
STRINGS = list_of(STRING, AttributeProto.STRINGS)
TENSOR = Kind("ndarray", lambda x: numpy_helper.from_array(array_of(x)), AttributeProto.TENSOR)
GRAPH = Kind("Builder", _graph, AttributeProto.GRAPH)
TYPE_NAME = Kind("str", lambda name: ONNX_TYPES[to_data_type(name)], AttributeProto.INT)
CONTEXT = Kind("str", debug_name)


def attribute_of(name: str, value: Any) -> AttributeProto:
    """An attribute of whichever type suits a Python value."""
    kinds = [INT, STRING, INTS, FLOATS, STRINGS, GRAPH]
    if isinstance(value, np.ndarray):
        kinds = [TENSOR]
    elif isinstance(value, float | np.floating):
        kinds = [FLOAT]
    for kind in kinds:
        try:
            return helper.make_attribute(name, kind.convert(value), attr_type=kind.stored)
        except TypeError:
            continue
    raise TypeError(f"The attribute {name!r} cannot hold {value!r}.")


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    default: Any = REQUIRED
    attribute: str | None = None
    """The attribute's name, where that is not the parameter's."""
    keyword_only: bool = False
    keeps_empty: bool = False
    """An empty list is a setting of its own, and not the default."""

    def __str__(self) -> str:
        default = "" if self.default is REQUIRED else f" = {self.default!r}"
        return f"{self.name}: {self.kind.label}{default}"


ARGS = Parameter("args", Kind(STRINGS.label, STRINGS.convert))
NUM_OUTPUTS = Parameter("num_outputs", Kind("int", _integer))
DEBUG = Parameter("debugContext", CONTEXT, "")
_DEBUG_SPELLINGS = ("debugContext", "debugName", "debugPrefix", "debug_context", "name")


def bind(
    method: str, parameters: Sequence[Parameter], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Every parameter's converted value, or the TypeError that the SDK's bindings raise."""
    try:
        positional = [item.name for item in parameters if not item.keyword_only]
        if len(args) > len(positional):
            raise TypeError(f"it takes at most {len(positional)} positional arguments")
        given = dict(zip(positional, args, strict=False))
        for key, value in kwargs.items():
            key = DEBUG.name if key in _DEBUG_SPELLINGS else key
            if key in given or all(key != item.name for item in parameters):
                raise TypeError(f"{key!r} is unknown, or is given twice")
            given[key] = value
        values = {}
        for item in parameters:
            value = given.get(item.name, item.default)
            if value is REQUIRED:
                raise TypeError(f"{item.name!r} is missing")
            absent = value is None and item.default is None
            values[item.name] = None if absent else item.kind.convert(value)
        return values
    except TypeError as error:
        raise TypeError(
            f"{method}(): incompatible function arguments. The following argument types are "
            f"supported:\n    ({', '.join(map(str, parameters))})\nHere {error}."
        ) from None


@dataclass(frozen=True)
class Method:
    op_type: str
    parameters: Sequence[Parameter]
    inputs: tuple[int, int | None] = (1, 1)
    """The least and the most."""
    outputs: int = 1
    """How many there are or, with a ``num_outputs`` parameter, the most."""
    prepare: Callable[[Graph, dict[str, Any]], None] | None = None
    """Checks the arguments, and may edit them."""
    returns_first: bool = False

    def call(self, graph: Graph, domain: str, version: int, values: dict[str, Any]) -> Any:
        """Adds the node. One output is returned as a name, and several as a list."""
        (least, most), given = self.inputs, len(values.get(ARGS.name, ()))
        if given < least or (most is not None and given > most):
            raise popart_exception(
                f"{self.op_type} has invalid number of inputs {given}. Must be between "
                f"{least}..{'inf' if most is None else most}"
            )
        if self.prepare:
            self.prepare(graph, values)
        count = values.get(NUM_OUTPUTS.name, self.outputs)
        if not 0 <= count <= min(self.outputs, MOST_OUTPUTS):
            raise popart_exception(
                f"{self.op_type} has an invalid number of outputs {count}. Must be between "
                f"0..{min(self.outputs, MOST_OUTPUTS)}"
            )
        attributes = [
            helper.make_attribute(item.attribute or item.name, value, attr_type=item.kind.stored)
            for item in self.parameters
            if item.kind.stored and (value := values[item.name]) is not None
            if value != [] or item.default is REQUIRED or item.keeps_empty
        ]
        inputs, name = values.get(ARGS.name, []), values[DEBUG.name]
        names = graph.add_node(
            self.op_type, inputs, count, attributes, name, domain=domain, version=version
        )
        if not self.outputs:
            return None
        return names[0] if self.outputs == 1 or self.returns_first else names


class Opset:
    """The methods of one operator set, such as ``builder.aiOnnx``."""

    def __init__(
        self, graph: Graph, label: str, domain: str, version: int, methods: dict[str, Method]
    ) -> None:
        self._graph, self._label, self._domain, self._methods = graph, label, domain, methods
        self.version = version

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__") or "_methods" not in vars(self):
            raise AttributeError(name)
        if name not in self._methods:
            raise AttributeError(f"'{self}' has no operator '{name}'. dir() lists its operators.")
        method = self._methods[name]

        def add(*args: Any, **kwargs: Any) -> Any:
            values = bind(name, method.parameters, args, kwargs)
            return method.call(self._graph, self._domain, self.version, values)

        add.__name__ = add.__qualname__ = name
        add.__doc__ = f"{name}({', '.join(map(str, method.parameters))}): adds a {method.op_type}."
        return add

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._methods})

    def __repr__(self) -> str:
        return f"{self._label}{self.version}"
