"""``builder.aiOnnx``: a method for each of ONNX's schemas.

The SDK's order is ``args``, ``num_outputs`` where that can vary, the required attributes,
the others, and ``debugContext``. Both groups of attributes are alphabetical.
"""

import functools
from collections.abc import Callable
from typing import Any

from onnx import defs, helper

from popart._builder import methods, windows
from popart._builder.graph import Graph
from popart._builder.methods import ARGS, DEBUG, NUM_OUTPUTS, REQUIRED, Kind, Method, Parameter
from popart._errors import popart_exception
from tremula.onnx.internal import find_schema

VERSIONS = range(6, defs.onnx_opset_version() + 1)

_KEYWORDS = ("And", "If", "Not", "Or", "Xor")
_UNBOUNDED = 2**31 - 1
_KINDS = {
    name: getattr(methods, name)
    for name in ("INT", "FLOAT", "STRING", "INTS", "FLOATS", "STRINGS", "TENSOR", "GRAPH")
}


def _dense(graph: Graph, values: dict[str, Any]) -> None:
    if isinstance(values["is_value_sparse"], str):  # Earlier opsets have the name here.
        values[DEBUG.name] = values["is_value_sparse"]
    elif values["is_value_sparse"]:
        raise popart_exception("A constant cannot be sparse. Give it as a dense array.")


def _count_parts(graph: Graph, values: dict[str, Any]) -> None:
    """From opset 18, a Split without sizes repeats its number of outputs as an attribute."""
    values["parts"] = None if any(values["args"][1:]) else values["num_outputs"]


_PREPARE: dict[str, Callable[[Graph, dict[str, Any]], None]] = {
    "AveragePool": windows.check_window,
    "Conv": windows.check_convolution,
    "MaxPool": windows.check_window,
    "Pad": windows.check_padding,
}


def _parameter(op_type: str, attribute: Any) -> Parameter:
    name, kind = attribute.name, _KINDS[attribute.type.name]
    if (op_type, name) == ("Cast", "to"):
        return Parameter(name, methods.TYPE_NAME)
    default: Any = REQUIRED if attribute.required else None
    if attribute.default_value.name:
        default = kind.convert(helper.get_attribute_value(attribute.default_value))
    # A default that is text is not stored, so that programs can add the attribute themselves.
    if attribute.default_value.name and kind in (methods.STRING, methods.STRINGS):
        default = None
    # The SDK leaves auto_pad out, so it must not shift the other arguments.
    reduces = op_type.startswith("Reduce")
    return Parameter(name, kind, default, keyword_only=name == "auto_pad", keeps_empty=reduces)


def _method(schema: Any, version: int) -> Method:
    op_type, prepare = schema.name, _PREPARE.get(schema.name)
    attributes = sorted(schema.attributes.values(), key=lambda a: (not a.required, a.name))
    parameters = [_parameter(op_type, item) for item in attributes if item.type.name in _KINDS]
    if op_type == "Constant":
        parameters = [Parameter("value", methods.TENSOR)]
        if version >= 11:
            parameters.append(Parameter("is_value_sparse", Kind("bool", lambda x: x), False))
            prepare = _dense
    if op_type == "Split" and "num_outputs" in schema.attributes:
        parameters = [item for item in parameters if item.name != "num_outputs"]
        parameters.append(Parameter("parts", methods.INT, None, "num_outputs", keyword_only=True))
        prepare = _count_parts
    if schema.min_output != schema.max_output:
        parameters.insert(0, NUM_OUTPUTS)
    if schema.max_input:
        parameters.insert(0, ARGS)
    inputs = schema.min_input, None if schema.max_input == _UNBOUNDED else schema.max_input
    if op_type == "Resize" and version >= 11:
        inputs = 1, inputs[1]
    return Method(op_type, [*parameters, DEBUG], inputs, schema.max_output, prepare)


@functools.cache
def methods_of(domain: str, version: int) -> dict[str, Method]:
    names = {schema.name for schema in defs.get_all_schemas() if schema.domain == domain}
    return {
        f"logical_{name.lower()}" if name in _KEYWORDS else name.lower(): _method(schema, version)
        for name in names
        if (schema := find_schema(domain, name, version))
    }
