"""Subscripts that are known only at run time: ``x[i]`` and ``x[i : i + 5]``, for a tensor ``i``.

PyTorch would read ``i`` in Python. Here they become index tensors. A slice keeps its length. On
an IPU it wraps round at the end of the axis; otherwise it is assumed to fit.
"""

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch.tracing import active_tracer, version
from tremula.capture.assumptions import assume
from tremula.capture.scope import is_known, known_value
from tremula.errors import CaptureError, user_source
from tremula.graph import family_of, is_view, value

aten = torch.ops.aten
_Where = tuple[Any, ...]
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)


class Subscripts:
    """The parts that it selects are copies. ``write_back`` makes them act as views."""

    def __init__(self, wrap_round: bool) -> None:
        self._wrap_round = wrap_round
        self._parts: list[tuple[Tensor, _Where, Tensor, int]] = []

    def handlers(self) -> dict[Any, Callable[..., Any]]:
        return {
            Tensor.__getitem__: lambda function, x, items: function(*self._resolve(x, items)),
            Tensor.__setitem__: lambda function, x, items, y: function(*self._resolve(x, items), y),
            **dict.fromkeys((torch.narrow, Tensor.narrow), self._narrow),
        }

    def write_back(self) -> None:
        """Pass on what has been done in place to a part."""
        for index in reversed(range(len(self._parts))):
            whole, where, part, seen = self._parts[index]
            if version(part) != seen:
                whole[where] = part
                self._parts[index] = (whole, where, part, version(part))

    def _resolve(self, x: Tensor, subscripts: Any) -> tuple[Tensor, Any]:
        """A part of ``x``, and static subscripts that mean the same in it."""
        items = list(subscripts) if isinstance(subscripts, tuple) else [subscripts]
        if not any(map(_is_dynamic, items)):
            return x, subscripts
        for position, axis in enumerate(list(_axes(x, items))):
            if _is_dynamic(item := items[position]):
                sliced = isinstance(item, slice)
                index = self._within(item, x.shape[axis]) if sliced else item.long().reshape(1)
                where = (*[slice(None)] * axis, index)
                part = x[where]
                self._parts.append((x, where, part, version(part)))
                x, items[position] = part, slice(None) if sliced else 0
        return x, tuple(items)

    def _within(self, item: slice, size: int) -> Tensor:
        positions = _positions(item)
        if not self._wrap_round:
            assume(
                (item.start >= 0) & (item.stop <= size),
                "This slice does not lie within its axis, so its length depends on tensor values, "
                "but a compiled model has static shapes.",
            )
        return positions % size

    def _narrow(self, function: Any, input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
        if not _is_variable(start):
            return function(input, dim, start, length)
        items = (*[slice(None)] * range(input.dim())[dim], slice(start, start + length))
        return self._resolve(input, items)[0]


def _is_variable(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in _INTEGERS and not is_known(item)


def _is_dynamic(item: Any) -> bool:
    if isinstance(item, slice):
        return _is_variable(item.start) or _is_variable(item.stop)
    return _is_variable(item) and item.dim() == 0


def _axes(x: Tensor, items: list[Any]) -> Iterator[int]:
    """The axis of ``x`` at which each subscript starts."""

    def width(item: Any) -> int:
        if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
            return item.dim()
        return 0 if item is None or item is ... or isinstance(item, bool) else 1

    axis = 0
    for item in items:
        yield axis
        axis += x.dim() - sum(map(width, items)) if item is ... else width(item)


def _positions(item: slice) -> Tensor:
    terms: dict[Hashable, int] = Counter()
    _add_terms(item.stop, 1, terms)
    _add_terms(item.start, -1, terms)
    length = terms.pop(None, 0)
    if any(terms.values()):
        raise CaptureError(
            "The length of this slice depends on tensor values, but a compiled model has static "
            "shapes. Make the end the start plus a constant, as in x[i : i + 5], or mask instead.",
            user_source(),
        )
    step = 1 if item.step is None else operator.index(item.step)
    if step < 1:
        raise ValueError("step must be greater than zero")
    return item.start.reshape(()) + torch.arange(0, max(length, 0), step)


def _constant(x: Any) -> int | None:
    if isinstance(x, fx.Node):
        x = known_value(value(x).reshape(()))
    return x if isinstance(x, int) else None


def _add_terms(x: Any, factor: int, terms: dict[Hashable, int]) -> None:
    """Add ``factor * x`` to a sum of multiples of unknowns. Its constant has the key None."""
    if isinstance(x, Tensor):
        x = active_tracer().node(x)
    if x is None:
        return
    if (constant := _constant(x)) is not None:
        terms[None] += factor * constant
        return
    family = family_of(x)
    operands = [value(node) for node in x.all_input_nodes]
    if not all(isinstance(t, Tensor) and t.dtype in _INTEGERS and t.numel() == 1 for t in operands):
        terms[_expression(x)] += factor
    elif family in (aten.add, aten.sub, aten.rsub) and len(x.args) == 2 and not x.kwargs:
        _add_terms(x.args[0], -factor if family is aten.rsub else factor, terms)
        _add_terms(x.args[1], -factor if family is aten.sub else factor, terms)
    elif family is aten.mul and (constant := _constant(x.args[1])) is not None:
        _add_terms(x.args[0], factor * constant, terms)
    elif family in (aten._to_copy, aten.clone) or is_view(x):
        _add_terms(x.args[0], factor, terms)
    else:
        terms[_expression(x)] += factor


def _expression(node: fx.Node) -> Hashable:
    """Equal for the same view of the same tensor, as in ``x[at[0] : at[0] + 5]``."""
    if node.op == "call_function" and is_view(node):
        return node.target, _expression(node.all_input_nodes[0]), repr(node.args[1:])
    return node
