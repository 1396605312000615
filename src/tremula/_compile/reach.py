"""The objects that some names lead to, with a copy of the places in each."""

import contextvars
import dataclasses
import datetime
import functools
import logging
import math
import os
import random
import time
import types
import uuid
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tremula._compile.lines import is_foreign
from tremula._compile.structure import is_atom, is_value, slot_names
from tremula._compile.symbols import Symbols, symbolic
from tremula._compile.tables import ABSENT, CONTENTS, Contents, Slots, Table, equal
from tremula.errors import CaptureError

_ALWAYS = (
    *("__call__", "__wrapped__", "cell_contents"),
    *("forward", "training", "_parameters", "_buffers", "_modules"),
)
_ITEMS = ("data", "_data", "maps")
"""Where the standard library's containers keep theirs."""
_IMPURE = (
    *(print, input, open, breakpoint, eval, exec, os.urandom, uuid.uuid4, random.SystemRandom),
    *(time.time, time.perf_counter, time.monotonic, time.time_ns, time.perf_counter_ns, time.sleep),
    *(datetime.datetime, datetime.date, np.random.default_rng, np.random.seed, np.save),
    *(torch.manual_seed, torch.seed, torch.set_rng_state, torch.save, torch.load),
)
_HIDING = (Iterator, torch.jit.ScriptModule, nn.parallel.DistributedDataParallel)
_WRAPPERS: dict[type, Callable[[Any], Iterable[Any]]] = {
    tuple: tuple.__iter__,
    frozenset: iter,
    deque: iter,
    types.MappingProxyType: lambda x: x.values(),
    types.MethodType: lambda x: (x.__func__, x.__self__),
    types.BuiltinMethodType: lambda x: (x.__self__,),
    functools.partial: lambda x: (x.func, x.args, x.keywords),
    property: lambda x: (x.fget, x.fset),
    functools.cached_property: lambda x: (x.func,),
    staticmethod: lambda x: (x.__func__,),
    classmethod: lambda x: (x.__func__,),
    weakref.ref: lambda x: (x(),),
    contextvars.ContextVar: lambda x: (x.get(None),),
}
_MEMOISED = type(functools.cache(len))


class Reach:
    def __init__(self, symbols: Symbols, varying: Container[Any], values: list[Any]) -> None:
        """The places in ``varying`` get Symbols, and their values are added to ``values``."""
        self._symbols, self._varying, self._values = symbols, varying, values
        self.tables: dict[int, Table] = {}
        self.reached: dict[int, Any] = {}
        self.routes: Counter[int] = Counter()
        """For each tensor, how many places lead to it."""
        self.names: set[str] = set(_ALWAYS)
        self.loaded: set[str] = set(_ALWAYS)
        """The names that are read, and not only assigned to."""
        self.variables: list[tuple[Table, Any]] = []
        self.contents: list[tuple[Any, Contents, Any, str | None]] = []
        self.refusal: CaptureError | None = None
        self._waiting: dict[str, list[tuple[Table, Any]]] = defaultdict(list)
        self._free: dict[str, list[types.CellType]] = defaultdict(list)
        self._cells: set[str] = set()
        self._originals: list[tuple[Table, Any, Any]] = []
        self._memoised: list[tuple[Any, int]] = []
        self._work: list[Any] = []
        self._source: str | None = None

    def changes(self) -> list[tuple[Table, Any, Any]]:
        """What the function has stored so far, and where."""
        return [
            (table, key, item)
            for table in self.tables.values()
            for key, item in table.changes().items()
            if not isinstance(item, types.ModuleType) and key != "__warningregistry__"
        ]

    def _undo(self) -> None:
        changed = defaultdict(list)
        for table, key, _ in self.changes():
            changed[table].append(key)
        for table, keys in changed.items():
            if isinstance(table.live, list) and len(table.live) != len(table.before):
                self._note("The function adds to a list, or takes from one.", table.source)
            table.restore(keys)
        for table, key, item in self._originals:
            table.put(key, item)
        for x, contents, before, source in self.contents:
            if not equal(before, contents.get(x)):
                contents.put(x, before)
                drawn = "draws random numbers outside PyTorch. Use torch.rand() and the like."
                changes = f"changes a {type(x).__name__}."
                self._note(f"The function {drawn if contents.draws else changes}", source)
        for function, misses in self._memoised:  # It may have kept a fake tensor.
            if function.cache_info().misses != misses:
                function.cache_clear()

    def _note(self, reason: str, source: str | None) -> CaptureError:
        self.refusal = self.refusal or CaptureError(reason, source)
        return self.refusal

    def _name(self, names: Iterable[str], loaded: bool = True) -> None:
        for name in names:
            if loaded:
                self.loaded.add(name)
            if name not in self.names:
                self.names.add(name)
                for table, key in self._waiting.pop(name, ()):
                    self._read(table, key)

    def _table(self, live: Any, owner: Any = None) -> Table:
        key = id(live if owner is None else owner)
        if key not in self.tables:
            self.tables[key] = Table(live, self._source, owner)
        return self.tables[key]

    def _read(self, table: Table, key: Any) -> None:
        if key in table.seen:
            return
        item = table.seen[key] = table.before.get(key, ABSENT)
        table.lines[key] = self._source
        self._work.append(item)
        stand_in = None
        if is_value(item) and table.place(key) in self._varying:
            stand_in = self._symbols.new(len(self._values), item)
            self._values.append(item)
            self.variables.append((table, key))
        elif type(item) is types.BuiltinFunctionType and item.__self__ is math:
            stand_in = symbolic(item)
        if stand_in is not None and table.get(key) is item:
            self._originals.append((table, key, item))
            table.before[key] = stand_in
            table.put(key, stand_in)

    def _by_name(self, table: Table) -> None:
        for name in table.before:
            if name in self.names:
                self._read(table, name)
            elif isinstance(name, str):
                self._waiting[name].append((table, name))

    def _whole(self, table: Table) -> None:
        table.whole = True
        for key in table.before:
            self._read(table, key)

    def _follow(self) -> None:
        while self._work:
            x = self._work.pop()
            if type(x) is str:
                self._name([x])
            elif x is not ABSENT and not is_atom(x):
                self.routes[id(x)] += 1
                if id(x) not in self.reached:
                    self.reached[id(x)] = x
                    self._check(x)
                    self._open(x)

    def _check(self, x: Any) -> None:
        kind = type(x)
        if any(x is function for function in _IMPURE) or kind is random.SystemRandom:
            name = getattr(x, "__name__", kind.__name__)
            raise self._note(
                f"The function uses {name}(), which is not a computation.", self._source
            )
        if issubclass(kind, _HIDING):
            reason = f"The function uses a {kind.__name__}, whose state is hidden."
            raise self._note(reason, self._source)

    def _open(self, x: Any) -> None:
        """Follow ``x`` to what it leads to."""
        kind = type(x)
        for base in kind.__mro__:
            if base in _WRAPPERS:
                self._work += _WRAPPERS[base](x)
            if base in CONTENTS:
                self.contents.append((x, CONTENTS[base], CONTENTS[base].get(x), self._source))
                return
        if kind is _MEMOISED:
            self._memoised.append((x, x.cache_info().misses))
        if x is os.getenv:
            self._work.append(os.environ)
        if kind is types.FunctionType:
            self._open_function(x)
        elif kind is types.CellType:
            self._read(self._table(Slots(x, ["cell_contents"]), x), "cell_contents")
        elif issubclass(kind, type):
            if not is_foreign(x.__module__):
                self._by_name(self._table(vars(x), x))
                self._work += x.__bases__
        elif issubclass(kind, types.ModuleType):
            if x is math or not is_foreign(x.__name__):
                self._by_name(self._table(vars(x)))
        elif not issubclass(kind, logging.Logger | dataclasses.Field):
            self._open_instance(x)

    def _open_function(self, function: types.FunctionType) -> None:
        self._work += [function.__defaults__, function.__kwdefaults__]
        if vars(function):
            self._by_name(self._table(vars(function)))
        foreign = is_foreign(function.__globals__.get("__name__"))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if foreign:  # A decorator, perhaps.
                self._work += filter(callable, Slots(cell, ["cell_contents"]).values())
            elif name in self._cells:
                self._work.append(cell)
            else:
                self._free[name].append(cell)

    def _open_instance(self, x: Any) -> None:
        kind = type(x)
        if issubclass(kind, dict | list):
            self._whole(self._table(x))
        attributes = getattr(x, "__dict__", None)
        plain = issubclass(kind, Tensor) or kind.__module__ == "collections"
        if type(attributes) is dict and (attributes or not plain):
            self._by_name(table := self._table(attributes))
            for name in _ITEMS if issubclass(kind, Collection) else ():
                self._read(table, name)
        elif names := slot_names(kind):
            self._by_name(self._table(Slots(x, names), x))
        self._work.append(kind)
