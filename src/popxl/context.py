"""What operators that are being added take from their surroundings: graph, IPU, order and name."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from popart._internal import ir as _ir
from tremula.errors import user_source

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.ir import Ir


class Context(threading.local):
    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.ipu_id: int | None = 0
        self.io_tile_set = False
        self.name_scopes: tuple[str, ...] = ()
        self.in_sequence: bool | None = None
        self.execution_context = _ir.ExecutionContext.Normal
        self.hooks: dict[int, Callable[[_ir.Op], object]] = {}
        self._handles = itertools.count(1)
        # For each graph: the last operator in sequence, and the unordered ones since.
        self.recent: dict[object, tuple[list[_ir.Op], list[_ir.Op]]] = {}

    @property
    def graph(self) -> Graph:
        if not self.graphs:
            raise RuntimeError(
                "No graph has been selected. Work inside `with ir.main_graph:`, or in a function "
                "that `ir.create_graph` calls."
            )
        return self.graphs[-1]

    main_graph = property(lambda self: self.graph.main_graph)
    ir = property(lambda self: self.graph.ir)

    def register_op_created_hook(self, fn: Callable[[_ir.Op], object]) -> int:
        self.hooks[handle := next(self._handles)] = fn
        return handle

    def remove_op_created_hook(self, handle: int) -> None:
        if self.hooks.pop(handle, None) is None:
            raise ValueError(f"Unknown op created hook {handle}")

    def _get_op_settings(self, name: str) -> _ir.Settings:
        tiles = _ir.TileSet.IO if self.io_tile_set else _ir.TileSet.Compute
        scoped = "/".join((*self.name_scopes, name))
        return _ir.Settings(scoped, self.ipu_id, tiles, self.execution_context, user_source())

    def _op_created(self, op: _ir.Op) -> None:
        self._add_in_sequence_topocons(op)
        for hook in list(self.hooks.values()):
            hook(op)

    def _add_in_sequence_topocons(self, op: _ir.Op) -> None:
        if self.in_sequence is None:
            return
        key = op.graph, op.settings.executionContext
        last, since = self.recent.setdefault(key, ([], []))
        for earlier in [*last, *since] if self.in_sequence else last:
            if earlier is not op:
                op.graph.topoCons().insert(earlier, op)
        if self.in_sequence:
            self.recent[key] = [op], []
        else:
            since.append(op)


_context = Context()


def get_current_context() -> Context:
    return _context


def get_current_graph() -> Graph:
    return _context.graph


def get_main_graph() -> Graph:
    return _context.main_graph


def get_ir() -> Ir:
    return _context.ir


gcg, gmg, gir = get_current_graph, get_main_graph, get_ir


@contextlib.contextmanager
def _setting(name: str, value: Any) -> Iterator[Any]:
    previous = getattr(_context, name)
    setattr(_context, name, value)
    try:
        yield value
    finally:
        setattr(_context, name, previous)


def ipu(ipu: int | None) -> Any:
    """Operators inside belong to this IPU of each replica."""
    return _setting("ipu_id", ipu)


def io_tiles() -> Any:
    """Operators inside belong to the tiles that an IPU sets aside for transfers."""
    return _setting("io_tile_set", True)


def _execution_context(execution_context: _ir.ExecutionContext) -> Any:
    return _setting("execution_context", execution_context)


@contextlib.contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """The names of tensors that are made inside start with ``name``."""
    with _setting("name_scopes", (*_context.name_scopes, name)) as scopes:
        yield list(scopes)


@contextlib.contextmanager
def in_sequence(mode: bool | Literal["pass"] = True) -> Iterator[bool | None]:
    """Operators inside run in the order in which they are added.

    Within that, those under ``False`` keep their place as a block, in any order among themselves,
    and those under ``"pass"`` are free of it altogether.
    """
    if mode is None:
        raise TypeError("`None` cannot be passed to `in_sequence`. Try `False` instead.")
    if mode not in (True, False, "pass"):
        raise ValueError(f"`in_sequence` takes True, False or 'pass', not {mode!r}.")
    try:
        with _setting("in_sequence", None if mode == "pass" else bool(mode)) as own:
            if own is None:
                _context.recent.clear()
            yield own
    finally:
        if _context.in_sequence is None:
            _context.recent.clear()


@contextlib.contextmanager
def debug_context_frame_offset(i: int) -> Iterator[int]:
    """For libraries' operators. The user's line is found without counting frames."""
    yield i


def op_debug_context(name: Any) -> Any:
    """A decorator for libraries' operators, with or without a name. They record their line."""
    return name if callable(name) else lambda function: function
