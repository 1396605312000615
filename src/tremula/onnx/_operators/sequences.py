"""Sequences and optionals. They exist at import time only, as lists and None."""

from typing import Any

import torch

from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value
from tremula.onnx._operators.common import scalar
from tremula.onnx._operators.control import unbind
from tremula.onnx._table import macro


def _position(lowering: Lowering, node: Node, value: Value) -> int:
    return scalar(lowering.static(node, value, "position"))


@macro("SequenceEmpty", "SequenceConstruct")
def construct(lowering: Lowering, node: Node, *items: Value) -> list[Value]:
    return list(items)


@macro("SequenceLength")
def length(lowering: Lowering, node: Node, items: list[Value]) -> Value:
    return lowering.constant(len(items))


@macro("SequenceAt")
def item_at(lowering: Lowering, node: Node, items: list[Value], position: Value) -> Value:
    return items[_position(lowering, node, position)]


@macro("SequenceInsert")
def insert(
    lowering: Lowering, node: Node, items: list[Value], item: Value, position: Value | None = None
) -> list[Value]:
    index = len(items) if position is None else _position(lowering, node, position)
    if abs(index) > len(items):
        raise IndexError(f"position {index} is outside a sequence of {len(items)}")
    return [*items[:index], item, *items[index:]]


@macro("SequenceErase")
def erase(
    lowering: Lowering, node: Node, items: list[Value], position: Value | None = None
) -> list[Value]:
    rest = list(items)
    del rest[-1 if position is None else _position(lowering, node, position)]
    return rest


@macro("SplitToSequence")
def split(lowering: Lowering, node: Node, x: Value, parts: Value | None = None) -> list[Value]:
    if parts is None and not node["keepdims"]:
        return unbind(lowering, node, x, node["axis"])
    sizes = 1 if parts is None else lowering.static(node, parts, "'split'")
    return list(lowering.emit_all(lambda _, data: data.split(sizes, node["axis"]), node, x))


@macro("ConcatFromSequence")
def concatenate(lowering: Lowering, node: Node, items: list[Value]) -> Value:
    join = torch.stack if node["new_axis"] else torch.cat
    return lowering.emit(lambda _, *tensors: join(tensors, node["axis"]), node, *items)


@macro("SequenceMap")
def map_sequence(lowering: Lowering, node: Node, *inputs: Any) -> tuple[list[Value], ...]:
    columns = [item if isinstance(item, list) else [item] * len(inputs[0]) for item in inputs]
    rows = [lowering.graph(node, node["body"], items) for items in zip(*columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(len(node["body"].output)))


@macro("Optional")
def optional(lowering: Lowering, node: Node, content: Any = None) -> tuple[Any]:
    return (content,)


@macro("OptionalHasElement")
def has_element(lowering: Lowering, node: Node, content: Any = None) -> Value:
    return lowering.constant(content is not None)


@macro("OptionalGetElement")
def get_element(lowering: Lowering, node: Node, content: Any) -> tuple[Any]:
    if content is None:
        raise ValueError("the optional is empty")
    return (content,)
