"""Accepts what the SDK's Python 3.8 did, and later versions refuse."""

import contextlib
import functools
from typing import Any


def allow_shared_defaults(dataclasses: Any) -> None:
    """A field's default may be another dataclass's instance, as in ``model: Model = Model()``."""
    decorate = dataclasses.dataclass

    @functools.wraps(decorate)
    def dataclass(cls: type | None = None, /, **options: Any) -> Any:
        if cls is None:
            return functools.partial(dataclass, **options)
        with contextlib.ExitStack() as stack:
            for default in vars(cls).values():
                kind = type(default.default if isinstance(default, dataclasses.Field) else default)
                if dataclasses.is_dataclass(kind) and kind.__hash__ is None:
                    kind.__hash__ = object.__hash__  # What is hashable passes for immutable.
                    stack.callback(setattr, kind, "__hash__", None)
            return decorate(cls, **options)

    dataclasses.dataclass = dataclass
