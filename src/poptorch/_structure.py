"""Take the tensors out of nested containers, and put others back in their places."""

import abc
import copy
import dataclasses
from collections import UserDict, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from poptorch._errors import create_error

__all__ = [
    "ICustomArgParser",
    "children",
    "custom_parser",
    "flatten",
    "rebuild",
    "registerCustomArgParser",
]


class ICustomArgParser(abc.ABC):
    """Teaches PopTorch where the tensors are in a class of your own."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]:
        """Yield the tensors of ``struct``, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """Return a new object like the original, taking its tensors from the iterator."""


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Let a type and its subclasses be inputs and outputs. None removes the type's parser."""
    if arg_parser is None:
        _parsers.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        _parsers[arg_data_type] = arg_parser
    else:
        raise create_error("arg_parser must inherit from ICustomArgParser")


def custom_parser(value: Any) -> ICustomArgParser | None:
    if not _parsers:
        return None
    if type(value) in _parsers:
        return _parsers[type(value)]
    return next((parser for kind, parser in _parsers.items() if isinstance(value, kind)), None)


def children(value: Any) -> dict[Any, Any] | None:
    """The items of a sequence, dictionary or dataclass by key; None for anything else."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, (dict, UserDict)):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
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
    if _parsers and (parser := custom_parser(old)) is not None:
        return parser.reconstruct(old, tensors)
    if isinstance(old, torch.Tensor):
        return next(tensors)
    kind = type(old)
    if isinstance(old, (tuple, list)):
        values = [_rebuild(item, tensors) for item in old]
        return kind(*values) if hasattr(old, "_make") else kind(values)
    if (old_items := children(old)) is None:
        return old
    items = {key: _rebuild(item, tensors) for key, item in old_items.items()}
    if isinstance(old, dict) and not isinstance(old, defaultdict):
        return kind(items)
    new = copy.copy(old)
    if isinstance(old, (dict, UserDict)):
        new.update(items)
    else:
        for name, item in items.items():
            object.__setattr__(new, name, item)  # The dataclass may be frozen.
    return new
