"""How a front end adds to ONNX, or departs from it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from tremula.onnx._node import Node
from tremula.onnx._table import STANDARD, Operators


@dataclass(frozen=True)
class Dialect:
    operators: Operators = STANDARD
    """Start from ``Operators(STANDARD)`` to add or replace rows."""
    around: Callable[[Node], AbstractContextManager[Any]] = nullcontext
    """Entered during capture around each node's torch calls, typically to act on
    ``node.annotations``. Nodes are only fused when their annotations are equal."""
    opsets: Mapping[str, int] = field(default_factory=dict)
    """Versions of the domains that a model uses without importing them."""
    check: Callable[[Node, Sequence[Any]], None] | None = None
    """Called with each node and its input Values before its row, to refuse them."""
    effects: Collection[tuple[str, str]] = ()
    """The (domain, name) of operators that run even if nothing reads their outputs."""
    pad_scan_outputs: bool = False
    """Where data ends a Loop early, fill its scan outputs with zeros instead of refusing."""
