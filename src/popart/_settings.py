"""The base of the classes of options: fixed names, checked types, and assignment by value."""

import copy
import dataclasses
import difflib
import enum
import numbers
import typing
from collections.abc import Collection, Mapping
from typing import Any


def _checked(name: str, kind: Any, value: Any) -> Any:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in members:
        return None if value is None else _checked(name, members[0], value)
    if origin is dict:
        if isinstance(value, Mapping):
            keys, values = members
            return {_checked(name, keys, k): _checked(name, values, v) for k, v in value.items()}
    elif origin is not None:
        if isinstance(value, Collection) and not isinstance(value, str | Mapping):
            return origin(_checked(name, members[0], item) for item in value)
    elif issubclass(kind, enum.Enum):
        if isinstance(value, kind) or (type(value) is int and value in list(kind)):
            return kind(value)
    elif kind is bool:
        if isinstance(value, numbers.Integral) or type(value).__name__ in ("bool", "bool_"):
            return bool(value)
    elif kind in (int, float):
        if isinstance(value, numbers.Integral if kind is int else numbers.Real):
            return kind(value)
    elif kind is str and hasattr(value, "__fspath__"):
        return str(value)
    elif isinstance(value, kind):
        return copy.deepcopy(value)
    raise TypeError(f"{name} takes a value of type {kind.__name__}, not {value!r}.")


class Settings:
    """Subclasses are dataclasses. Their annotations say what may be assigned."""

    def __setattr__(self, name: str, value: Any) -> None:
        fields: dict[str, dataclasses.Field] = getattr(self, "__dataclass_fields__", {})
        if name in fields:
            value = _checked(name, fields[name].type, value)
        elif not isinstance(getattr(type(self), name, None), property):
            close = difflib.get_close_matches(name, fields, 1)
            advice = f" Did you mean {close[0]}?" if close else ""
            raise AttributeError(f"{type(self).__name__} has no option {name!r}.{advice}")
        object.__setattr__(self, name, value)
