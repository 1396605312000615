"""ONNX's operators that mean something else in PopART."""

from dataclasses import replace
from typing import Any

import torch

from popart._dialect.refusals import scales_half
from popart._dialect.table import dialect_of, override, standard
from tremula.onnx import STANDARD, Lowering, Node, Value
from tremula.onnx.internal import unroll_scan

_COORDINATES = "coordinate_transformation_mode"


@override("ArgMax", "ArgMin", "TopK")
def with_short_indices(lowering: Lowering, node: Node, *inputs: Value) -> tuple[Value, ...]:
    *values, indices = standard(lowering, node, inputs)
    if not dialect_of(lowering).building:
        indices = lowering.emit(lambda _, x: x.to(torch.int32), node, indices)
    return *values, indices


@override("Mul")
def multiply(lowering: Lowering, node: Node, left: Value, right: Value) -> Any:
    if scales_half(node, left, right):
        return lowering.emit(lambda _, a, b: (a.float() * b.float()).half(), node, left, right)
    return standard(lowering, node, (left, right))


@override(*(name for name in STANDARD.names("") if name.startswith("Reduce")))
def reduce(lowering: Lowering, node: Node, *inputs: Value | None) -> tuple[Value, ...]:
    """An empty ``axes`` attribute means no axis. Only an absent one means all."""
    if node.get("axes") == []:
        node = replace(node, attributes={**node.attributes, "noop_with_empty_axes": 1})
    return standard(lowering, node, inputs)


@override("Resize")
def resize(lowering: Lowering, node: Node, *inputs: Value | None) -> tuple[Value, ...]:
    settings = dict(node.attributes)
    if node.version < 11:
        settings = {"nearest_mode": "pytorch", _COORDINATES: "half_pixel", **settings}
    if settings["nearest_mode"] == "pytorch":
        settings["nearest_mode"] = "floor"
        if settings["mode"] == "nearest":
            settings[_COORDINATES] = "asymmetric"
    return standard(lowering, replace(node, attributes=settings), inputs)


@override("ConvTranspose")
def transposed(lowering: Lowering, node: Node, *inputs: Value | None) -> tuple[Value, ...]:
    """To reach ``output_shape``, the SDK crops the odd pixel from the other end."""
    if node.get("output_shape") and node.version <= 11:
        mode = "SAME_LOWER" if node["auto_pad"] == "SAME_UPPER" else "SAME_UPPER"
        node = replace(node, attributes={**node.attributes, "auto_pad": mode})
    return standard(lowering, node, inputs)


@override("Scan", since=9)
def scan(lowering: Lowering, node: Node, *inputs: Value) -> tuple[Value, ...]:
    """A body whose inputs are untyped sees the scanned axis, with size 1."""
    untyped = not node["body"].input[len(inputs) - 1].HasField("type")
    directions = node.get("scan_input_directions")
    return tuple(unroll_scan(lowering, node, list(inputs), directions, keep_axes=untyped))
