"""Arguments and results as a hashable form, and the tensors, numbers and strings that fill it."""

import dataclasses
import enum
import types
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tremula._compile.symbols import Symbol

Form = Any
"""``TENSOR``, ``VALUE``, a ``Same``, or a container's (type, keys, attribute names, items)."""
TENSOR, VALUE = "tensor", "value"
_ATOMS = (type(None), bool, bytes, enum.Enum, torch.dtype, torch.device, torch.Size, range)
_RECORDS = (dict, UserDict, types.SimpleNamespace)
_DEEPEST = 8


def is_value(x: Any) -> bool:
    """Whether ``x`` is of a kind that may change from call to call at no cost."""
    return type(x) in (int, float, str) or issubclass(type(x), np.integer | np.floating)


def is_atom(x: Any) -> bool:
    """Whether ``x`` is as good as anything equal to it."""
    return is_value(x) or isinstance(x, _ATOMS)


class Same:
    """Something that is passed on as it is."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self._key = (type(item), item) if isinstance(item, _ATOMS) else id(item)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self._key == other._key


class Leaves(NamedTuple):
    tensors: list[Tensor]
    values: list[Any]


def flatten(x: Any, leaves: Leaves, whole: Container[int] = (), depth: int = 0) -> Form:
    """Adds to ``leaves``. Objects whose ids are in ``whole`` are not taken apart."""
    kind = type(x)
    if whole and id(x) in whole:
        return Same(x)
    if kind is Tensor or issubclass(kind, Tensor):
        leaves.tensors.append(x)
        return TENSOR
    if kind is tuple or kind is list:
        return kind, None, (), tuple([flatten(item, leaves, whole, depth) for item in x])
    if kind is dict:
        return kind, tuple(x), (), tuple([flatten(i, leaves, whole, depth) for i in x.values()])
    if kind is Symbol or is_value(x):
        leaves.values.append(x)
        return VALUE
    if depth > _DEEPEST or not _is_container(x):
        return Same(x)
    if isinstance(x, tuple | list):
        return kind, None, (), tuple(flatten(item, leaves, whole, depth + 1) for item in x)
    items, attributes = dict(x.items()) if isinstance(x, dict) else {}, _attributes(x)
    forms = [flatten(i, leaves, whole, depth + 1) for i in (*items.values(), *attributes.values())]
    return kind, tuple(items), tuple(attributes), tuple(forms)


def rebuild(form: Form, tensors: Iterator[Any], values: Iterator[Any]) -> Any:
    if form is TENSOR:
        return next(tensors)
    if form is VALUE:
        return next(values)
    if type(form) is Same:
        return form.item
    kind, keys, names, forms = form
    items = [rebuild(item, tensors, values) for item in forms]
    if keys is None:
        return getattr(kind, "_make", kind)(items)
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    # Constructors are passed over, because they may compute fields or check them.
    new = kind.__new__(kind)
    for key, item in zip(keys, items, strict=False):
        (OrderedDict if isinstance(new, OrderedDict) else dict).__setitem__(new, key, item)
    for name, item in zip(names, items[len(keys) :], strict=True):
        object.__setattr__(new, name, item)
    return new


def kept_objects(form: Form) -> Iterator[Any]:
    if type(form) is Same:
        yield form.item
    elif type(form) is tuple:
        for item in form[3]:
            yield from kept_objects(item)


def loss_in(result: Any) -> Any:
    """The result itself, its first item, or its item or attribute named ``loss``."""
    if isinstance(result, Mapping):
        return result.get("loss")
    if isinstance(result, Tensor) or hasattr(result, "loss"):
        return getattr(result, "loss", result)
    return loss_in(result[0]) if isinstance(result, tuple | list) and result else None


def slot_names(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base))
    return [
        name
        for name in members
        if isinstance(getattr(kind, name, None), types.MemberDescriptorType)
    ]


def _attributes(x: Any) -> dict[str, Any]:
    names = ["default_factory"] if isinstance(x, defaultdict) else slot_names(type(x))
    return {**getattr(x, "__dict__", {}), **{n: getattr(x, n) for n in names if hasattr(x, n)}}


def _is_container(x: Any) -> bool:
    if isinstance(x, _ATOMS) or callable(x):
        return False
    return isinstance(x, (tuple, list, *_RECORDS)) or dataclasses.is_dataclass(x) or _is_data(x, 0)


def _is_data(x: Any, depth: int) -> bool:
    """Whether an object holds tensors, and is no owner of models."""
    if isinstance(x, Tensor):
        return True
    if depth > _DEEPEST // 2 or callable(x) or isinstance(x, (*_ATOMS, types.ModuleType)):
        return False
    if isinstance(x, tuple | list):
        items = list(x)
    else:
        items = list((x if isinstance(x, dict) else _attributes(x)).values())
    owner = isinstance(x, torch.optim.Optimizer) or any(isinstance(i, nn.Module) for i in items)
    return not owner and any(_is_data(item, depth + 1) for item in items)
