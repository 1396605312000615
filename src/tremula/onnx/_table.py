"""The operator table: a new operator, or a new version of one, is a new row."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Row:
    function: Callable[..., Any]
    since: int = 1
    static: Mapping[int, str] = field(default_factory=dict)
    """Inputs that decide shapes, by position. The function gets them as Python numbers."""
    concrete: bool = False
    """The output's shape depends on the values of all inputs, so they must be constants."""
    folds: bool = True
    """False if the result is not a function of the inputs, so is never a constant."""
    macro: bool = False
    attributes: Mapping[str, Any] | None = None
    """Where ONNX has no schema for the operator: each attribute's default, None or an ``Only``."""


@dataclass(frozen=True)
class Only:
    """The one value of an attribute that a row supports."""

    value: Any


class Operators:
    """Rows by domain, name and first version. These rows hide those of ``base``."""

    def __init__(self, base: Operators | None = None) -> None:
        self._base = base
        self._rows: dict[tuple[str, str], dict[int, Row]] = {}

    def row(
        self,
        *names: str,
        domain: str = "",
        since: int = 1,
        static: tuple[str, ...] = (),
        concrete: bool = False,
        folds: bool = True,
        attributes: Mapping[str, Any] | None = None,
    ) -> Callable[[Function], Function]:
        """Registers ``function(node, *tensors)``, which returns a tensor or several.

        The function is ordinary torch code. It runs on real tensors to fold constants, on
        meta tensors to infer shapes, and under capture. Omitted inputs are None or absent.
        The parameters named in ``static`` get numbers or lists: from the input, which must
        be a constant, or from the attribute of that name, which older versions have.
        Returning NotImplemented selects the function body in the operator's schema.
        """

        def register(function: Function) -> Function:
            parameters = list(inspect.signature(function).parameters)[1:] if static else []
            positions = {parameters.index(name): name for name in static}
            found = Row(function, since, positions, concrete, folds, attributes=attributes)
            self._add(names, domain, found)
            return function

        return register

    def macro(
        self,
        *names: str,
        domain: str = "",
        since: int = 1,
        attributes: Mapping[str, Any] | None = None,
    ) -> Callable[[Function], Function]:
        """Registers ``function(lowering, node, *values)``, which runs once, at import time.

        It returns a Value, or a tuple with one for each output; a list is an ONNX sequence.
        It makes them with the Lowering's ``emit``, ``apply``, ``graph`` and ``constant``.
        """

        def register(function: Function) -> Function:
            self._add(names, domain, Row(function, since, macro=True, attributes=attributes))
            return function

        return register

    def _add(self, names: tuple[str, ...], domain: str, row: Row) -> None:
        for name in names:
            self._rows.setdefault((domain, name), {})[row.since] = row

    def names(self, domain: str) -> set[str]:
        inherited = self._base.names(domain) if self._base else set()
        return inherited | {name for own, name in self._rows if own == domain}

    def find(self, domain: str, name: str, version: int) -> Row | None:
        rows = self._rows.get((domain, name), {})
        versions = [since for since in rows if since <= version]
        if versions:
            return rows[max(versions)]
        return self._base.find(domain, name, version) if self._base else None


STANDARD = Operators()
"""ONNX's operators, and ONNX Runtime's. The modules of ``_operators`` fill it."""
row = STANDARD.row
macro = STANDARD.macro
# ONNX Runtime's own domain, which it lets a model use without importing it.
microsoft_row = functools.partial(row, domain="com.microsoft", since=0, attributes={})
microsoft_macro = functools.partial(macro, domain="com.microsoft", since=0, attributes={})
