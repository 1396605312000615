"""Finds what a function reads of Python's state while it is captured, and what it changes.

A function can reach only what its globals, its closure and its arguments lead to, through items
and through the attributes that its code names. So before each line first runs, its names are
followed in every object reached so far. That finds more than is read, but never less, and it
copies each object's places before the function can change them.
"""

import contextlib
import sys
import types
from collections.abc import Container, Iterable, Iterator
from dataclasses import Field
from typing import Any

from torch import nn

from tremula._compile.lines import Line, is_foreign, lines_of
from tremula._compile.reach import Reach
from tremula._compile.symbols import Symbols
from tremula.errors import CaptureError, user_source


class Unready(CaptureError):
    """The model needs one eager call first."""


class Watcher(Reach):
    def __init__(self, symbols: Symbols, varying: Container[Any], values: list[Any]) -> None:
        super().__init__(symbols, varying, values)
        self._visited: set[tuple[int, int]] = set()
        self._importing = False

    @contextlib.contextmanager
    def watching(self, roots: Iterable[Any]) -> Iterator[None]:
        """Afterwards, everything is as it was before."""
        previous = sys.gettrace()
        try:
            self._work += roots
            self._follow()
            sys.settrace(self._on_call)
            yield
        finally:
            sys.settrace(previous)
            self._undo()
            if self.refusal is not None:  # Even if the function has caught it.
                raise self.refusal from None

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if self._importing:
            return None
        module = frame.f_globals.get("__name__")
        if module == nn.modules.lazy.__name__:
            self.refusal = Unready("A lazy module has no shapes yet.", user_source(frame))
            raise self.refusal
        if not is_foreign(module):
            return self._on_line
        if module == "logging" and frame.f_code.co_name == "_log":
            caller: Any = frame.f_back.f_back  # type: ignore[union-attr]
            once = caller.f_code.co_name.endswith("_once")
            if not once and not is_foreign(caller.f_globals.get("__name__")):
                raise self._note("The function writes to a log.", user_source(caller))
        if frame.f_code.co_name == "_find_and_load":
            self._importing = True
            return self._on_import
        return None

    def _on_import(self, frame: types.FrameType, event: str, _: Any) -> Any:
        self._importing = event != "return"
        return self._on_import

    def _on_line(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "line":
            line, key = lines_of(frame.f_code)[frame.f_lineno], (id(frame.f_code), frame.f_lineno)
            if key not in self._visited:
                self._visited.add(key)
                self._source = user_source(frame)
                self._before(line, frame)
            if line.looks_up:
                given = (x.name if type(x) is Field else x for x in frame.f_locals.values())
                self._name([x for x in given if type(x) is str])
                self._follow()
        return self._on_line

    def _before(self, line: Line, frame: types.FrameType) -> None:
        self.reached[id(frame.f_code)] = frame.f_code  # Or another could get its id.
        self._name([frame.f_code.co_name, *line.attributes])
        self._name(line.stores, loaded=False)
        self.loaded.update(line.globals)
        for name in line.globals:
            self._read(self._table(frame.f_globals), name)
        for name in set(line.cells) - self._cells:
            self._cells.add(name)
            self._work += self._free.pop(name, ())
        self._work += [sys.modules.get(name) for name in line.imports]
        self._follow()
        if line.looks_up and line.builds_text:  # As in getattr(self, f"layer{i}").
            self._name([n for n in self._waiting if any(part in n for part in line.attributes)])
        # Python may write the locals back, so they are read only once the cells have Symbols.
        scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
        for first, *names in line.paths:
            if "grad_fn" in (first, *names) and names and names[-1].startswith("register"):
                raise self._note("The function hooks a node of autograd.", self._source)
            x = next((scope[first] for scope in scopes if first in scope), None)
            if type(x) is types.BuiltinFunctionType:
                self._work.append(x)
            while names and type(x) is types.ModuleType and is_foreign(x.__name__):
                self._work.append(x := vars(x).get(names.pop(0)))
        self._follow()
