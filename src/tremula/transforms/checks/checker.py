"""Collects the checks of a graph while it is retraced."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, fx

from tremula._torch.tracing import active_tracer
from tremula.graph import Key, family_of, value

aten = torch.ops.aten
PASSED = torch.iinfo(torch.int64).min
COVERED_BY = "covered by"
"""In the ``meta`` of a ``where`` that makes an index harmless: the key of its check."""
_INTEGERS = (torch.int32, torch.int64)
_SAME_VALUES = {
    *(aten.view, aten._unsafe_view, aten.expand, aten.unsqueeze, aten.squeeze),
    *(aten.permute, aten.transpose, aten.t, aten.alias, aten.detach, aten.clone),
}


@dataclass(frozen=True)
class Check:
    message: str
    """May hold ``{value}``."""
    source: str | None
    bounds: tuple[Key, int, int] | None = None
    """It passes for certain if all of this input lies in this half-open range."""


def _values_of(node: fx.Node) -> Hashable:
    """Equal for tensors that hold the same values, as each layer's ``edges[0][:, None]`` does."""
    while family_of(node) in _SAME_VALUES:
        node = node.all_input_nodes[0]
    return _spelling(node)


def _spelling(node: fx.Node) -> Hashable:
    if _picks(node):
        return node.target, _spelling(node.all_input_nodes[0]), node.args[1:]
    return node


def _picks(node: fx.Node) -> bool:
    """Whether a node holds some of its operand's integers."""
    if node.target is aten._to_copy.default:
        return (
            value(node).dtype == torch.int64 and value(node.all_input_nodes[0]).dtype in _INTEGERS
        )
    return node.target in (aten.select.int, aten.slice.Tensor)


def _before_wrapping(node: fx.Node) -> fx.Node | None:
    """The ``x`` of ``where(x < 0, ..., x)``, which is how an index is counted from the end."""
    if node.target is not aten.where.self:
        return None
    test, x = node.all_input_nodes[0], cast(fx.Node, node.args[2])
    return x if test.target is aten.lt.Scalar and test.args == (x, 0) else None


def _input_behind(node: fx.Node) -> Key | None:
    while _picks(node) or family_of(node) in _SAME_VALUES:
        node = node.all_input_nodes[0]
    inputs = active_tracer().inputs.items()
    return next((key for key, x in inputs if key.kind == "input" and x is value(node)), None)


class Checker:
    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.results: dict[Key, Tensor] = {}
        self.source: str | None = None
        self._ranges: dict[Hashable, Key] = {}

    def require(self, good: Tensor, values: Tensor | int, message: str) -> None:
        if good.numel():
            values = values.long().clamp(min=PASSED + 1) if isinstance(values, Tensor) else values
            self.results[Key("check", len(self.checks))] = torch.where(good, PASSED, values).amax()
            self.checks.append(Check(message, self.source))

    def within(
        self, index: Tensor, low: int, size: int, message: str, ignored: int | None = None
    ) -> Tensor:
        if not index.numel():
            return index
        shape, node = index.shape, active_tracer().node(index)
        subject = _values_of(node), low, size, ignored
        for axis in range(index.dim()):  # Check a broadcast index once.
            if index.stride(axis) == 0 and shape[axis] > 1:
                index = index.narrow(axis, 0, 1)
        good = (index >= low) & (index < size)
        if ignored is not None:
            good = good | (index == ignored)
        if subject not in self._ranges:
            self._ranges[subject] = Key("check", len(self.checks))
            self.require(good, index, message)
            plain = _before_wrapping(node)
            if (key := _input_behind(plain or node)) is not None:
                bounds = key, max(low, 0) if plain else low, size
                self.checks[-1] = replace(self.checks[-1], bounds=bounds)
        safe = torch.where(good, index, max(low, 0))
        active_tracer().node(safe).meta[COVERED_BY] = self._ranges[subject]
        return safe.expand(shape)

    def index(self, index: Tensor, size: int, negative: bool = False) -> Tensor:
        message = (
            f"Index {{value}} is out of range for a dimension of size {size}. "
            "Check the data that the index comes from."
        )
        return self.within(index, -size if negative else 0, size, message)
