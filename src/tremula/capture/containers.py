"""Take the tensors out of nested containers, and put others back in their places."""

import copy
import dataclasses
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

PARSERS: dict[type, Any] = {}
"""By the type that each takes apart. They have the methods of ``poptorch.ICustomArgParser``."""


@dataclasses.dataclass(frozen=True)
class Opened:
    """A plain object that counts as a container. ``rebuild`` gives a copy of the object."""

    original: Any
    attributes: dict[str, Any]


def custom_parser(value: Any) -> Any:
    if not PARSERS:
        return None
    if type(value) in PARSERS:
        return PARSERS[type(value)]
    return next((parser for kind, parser in PARSERS.items() if isinstance(value, kind)), None)


def children(value: Any) -> dict[Any, Any] | None:
    """The items of a sequence, dictionary or dataclass by key; None for anything else."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, (dict, UserDict)):
        return dict(value.items())
    if isinstance(value, Opened):
        return value.attributes
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return fields | getattr(value, "__dict__", {})  # With what __post_init__ has derived.
    return None


def flatten(structure: Any) -> list[torch.Tensor]:
    """The tensors in ``structure``, depth first."""
    if (parser := custom_parser(structure)) is not None:
        return list(parser.yieldTensors(structure))
    if isinstance(structure, torch.Tensor):
        return [structure]
    return [tensor for item in (children(structure) or {}).values() for tensor in flatten(item)]


def rebuild(structure: Any, tensors: Iterable[Any]) -> Any:
    """A copy of ``structure``, with the same container types, that holds ``tensors`` instead."""
    return _rebuild(structure, iter(tensors))


def _rebuild(old: Any, tensors: Iterator[Any]) -> Any:
    if PARSERS and (parser := custom_parser(old)) is not None:
        return parser.reconstruct(old, tensors)
    if isinstance(old, torch.Tensor):
        return next(tensors)
    if (items := children(old)) is None:
        return old
    items = {key: _rebuild(item, tensors) for key, item in items.items()}
    return _with_children(old.original if isinstance(old, Opened) else old, items)


def _with_children(old: Any, items: dict[Any, Any]) -> Any:
    kind = type(old)
    if isinstance(old, (tuple, list)):
        return kind(*items.values()) if hasattr(old, "_make") else kind(list(items.values()))
    if isinstance(old, dict) and not isinstance(old, defaultdict):
        return kind(items)
    new = copy.copy(old)
    if isinstance(old, (dict, UserDict)):
        new.update(items)
    else:
        for name, item in items.items():
            object.__setattr__(new, name, item)  # The dataclass may be frozen.
    return new


def open_objects(structure: Any, wanted: Callable[[torch.Tensor], bool]) -> Any:
    """``structure``, in which plain objects that hold a ``wanted`` tensor are ``Opened``."""
    visited: dict[int, tuple[Any, Any]] = {}  # Holding each value keeps its id its own.

    def visit(value: Any) -> Any:
        closed = (torch.Tensor, torch.nn.Module, type, ModuleType)
        if isinstance(value, closed) or custom_parser(value) is not None:
            return value
        if id(value) not in visited:
            visited[id(value)] = (value, value)  # For a reference back to it from within.
            visited[id(value)] = (value, opened(value))
        return visited[id(value)][1]

    def opened(value: Any) -> Any:
        if (items := children(value)) is not None:
            new = {key: visit(item) for key, item in items.items()}
            same = all(new[key] is item for key, item in items.items())
            return value if same else _with_children(value, new)
        attributes = {name: visit(item) for name, item in getattr(value, "__dict__", {}).items()}
        return Opened(value, attributes) if any(map(wanted, flatten(attributes))) else value

    return visit(structure)
