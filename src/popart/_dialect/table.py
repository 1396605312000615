"""The table that the dialect's modules fill, and what their rows share."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from popart._dialect.names import GRAPHCORE
from popart._dialect.options import DialectOptions
from popart._errors import popart_exception
from tremula.onnx import STANDARD, Dialect, Lowering, Node, Operators, Value

OPERATORS = Operators(STANDARD)
row = functools.partial(OPERATORS.row, domain=GRAPHCORE)
macro = functools.partial(OPERATORS.macro, domain=GRAPHCORE)
override = OPERATORS.macro
"""Takes the place of one of ONNX's own operators."""


@dataclass(frozen=True)
class PopartDialect(Dialect):
    options: DialectOptions = field(default_factory=DialectOptions)
    building: bool = False
    """For the Builder, which must record ONNX's own types."""


def dialect_of(lowering: Lowering) -> PopartDialect:
    assert isinstance(lowering.dialect, PopartDialect)
    return lowering.dialect


def standard(
    lowering: Lowering, node: Node, inputs: Sequence[Value | None], op_type: str | None = None
) -> tuple[Any, ...]:
    """The results of ONNX's own row for the node."""
    found = STANDARD.find("", op_type or node.op_type, node.version)
    assert found is not None
    return lowering.apply(found, node, inputs)


def refusal(node: Node, message: str) -> popart_exception:
    """An error with the SDK's text, which programs match. Its note names the node."""
    error = popart_exception(message)
    error.add_note(f"In {node}")
    return error


def spelled(shape: Sequence[int]) -> str:
    """A list as the SDK's messages print it."""
    return f"[{' '.join(map(str, shape))}]"
