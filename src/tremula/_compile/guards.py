"""Tells whether everything that a capture read of Python's state is still as it was."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from tremula._compile.structure import is_atom, is_value
from tremula._compile.tables import ABSENT, Slots, Table, Unchanged, equal
from tremula._compile.watcher import Watcher

_REQUIRES_GRAD = attrgetter("requires_grad")


class Borrowed:
    """The caller's tensors by name, and the memory that they had when last looked at."""

    def __init__(self, tensors: Mapping[Any, Tensor]) -> None:
        self.tensors = dict(tensors)
        self.memory: dict[Any, Tensor] = {}
        """A new dictionary whenever any has moved."""
        self.look()

    def look(self) -> None:
        self._all = list(self.tensors.values())
        self.names = dict(zip(map(id, self._all), self.tensors, strict=True))
        self.memory = {name: tensor.detach() for name, tensor in self.tensors.items()}
        self._addresses = list(map(Tensor.data_ptr, self._all))
        self._requires_grad = list(map(_REQUIRES_GRAD, self._all))
        self._forms = list(map(Tensor.stride, self._all)), list(map(Tensor.numel, self._all))

    def __call__(self) -> bool:
        """Whether they still have the same form. Those that have only moved are followed."""
        if list(map(_REQUIRES_GRAD, self._all)) != self._requires_grad:
            return False
        if (list(map(Tensor.stride, self._all)), list(map(Tensor.numel, self._all))) != self._forms:
            return False
        if list(map(Tensor.data_ptr, self._all)) != self._addresses:
            if not all(map(have_same_form, self.memory.values(), self._all)):
                return False
            self.look()
        return True


def have_same_form(old: Tensor, new: Tensor) -> bool:
    def form(x: Tensor) -> tuple[Any, ...]:
        return x.shape, x.dtype, x.device, x.layout, x.is_conj(), x.is_neg()

    return form(old) == form(new) and old.stride() == new.stride()


class Guards:
    """Nearly always, each place holds the very same object. Only otherwise is more asked."""

    def __init__(self, watcher: Watcher, weights: Borrowed, stored: Sequence[Any]) -> None:
        """``stored`` has the tables and keys that the function writes to."""
        self._weights, self._names = weights, watcher.names
        self._variables = watcher.variables
        self._contents = [(x, c.get, old) for x, c, old, _ in watcher.contents if not c.draws]
        self._shared = {id(x) for x in weights.tensors.values() if watcher.routes[id(x)] != 1}
        unread = [(t, key) for t, key in stored if not t.whole and key not in watcher.loaded]
        self._ignored = {*unread, *watcher.variables}
        self._idle: list[tuple[Table, Any]] = []
        """Places whose tensor keeps being replaced, and is not used."""
        self._tables = list(watcher.tables.values())
        for table in self._tables:
            now = table.copy()
            keys = now if table.whole else table.seen
            table.seen = {key: now.get(key, ABSENT) for key in keys}
            table.before = dict.fromkeys(now)  # Only the names still matter.
        self._renew()

    def __call__(self, values: list[Any]) -> bool:
        """Adds the values of the places that have Symbols."""
        if not (self._unchanged() or self._accept_changes()) or not self._weights():
            return False
        for table, key in self._idle:
            if not isinstance(table.get(key), Tensor):
                return False
        for x, get, old in self._contents:
            if not equal(old, get(x)):
                return False
        for table, key in self._variables:
            values.append(table.get(key))
        return True

    def depend_on(self, table: Table, key: Any, new: Any) -> bool:
        """Whether storing ``new`` could change what the next call does."""
        if (table, key) in self._variables:
            return True
        if (table, key) in self._ignored or not (table.whole or key in self._names):
            return False
        old = table.seen.get(key, ABSENT)
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            return id(old) in self._weights.names
        return not (is_atom(old) and type(old) is type(new) and old == new)

    def changed_values(self) -> Iterator[Any]:
        """The places in which one number or string has taken the place of another."""
        for table, key, old in self._places():
            if is_value(old) and is_value(new := table.get(key)) and old != new:
                yield table.place(key)

    def culprit(self) -> tuple[str, str | None]:
        """Words for something that has changed, and the line that led to it."""
        for table, key, old in (*self._places(), *((*at, ABSENT) for at in self._variables)):
            if not self._is_as_good(old, table.get(key), {}):
                named = isinstance(key, str) and key != "cell_contents"
                return repr(key) if named else "A variable", table.lines.get(key, table.source)
        for table in self._tables:
            if table.whole and len(table.live) != len(table.seen):
                return f"A {type(table.live).__name__}", table.source
        return "An argument or an array", None

    def loosely(self) -> Unchanged:
        """A check of only the switches, modules and hooks."""
        places = [
            (table.live, key, item)
            for table, key, item in self._places()
            if item is None or isinstance(item, bool) or callable(item)
        ]
        return Unchanged(
            places, [t.live for t in self._tables if t.whole and type(t.live) is not list]
        )

    def _places(self) -> Iterator[tuple[Table, Any, Any]]:
        for table in self._tables:
            for key, item in table.seen.items():
                if (table, key) not in self._ignored:
                    yield table, key, item

    def _renew(self) -> None:
        places = [(t.live, key, item) for t, key, item in self._places() if item is not ABSENT]
        sized = [t for t in self._tables if type(t.live) is not Slots or not t.live.is_full()]
        self._unchanged = Unchanged(places, [table.live for table in sized])

    def _accept_changes(self) -> bool:
        """Whether all that has changed is unread, or equal, or a tensor of the same form."""
        for table in self._tables:
            keys = table.copy().keys()
            if table.whole and not equal(list(keys), list(table.seen)):
                return False
            added = (keys - table.before.keys()) & self._names
            if any((table, key) not in self._ignored for key in added):
                return False
        changed = [
            (t, key, old, new) for t, key, old in self._places() if (new := t.get(key)) is not old
        ]
        swaps: dict[Any, Tensor] = {}
        if not all(self._is_as_good(old, new, swaps) for _, _, old, new in changed):
            return False
        tensors = self._weights.tensors | swaps
        if len(set(map(id, tensors.values()))) < len(tensors) or not self._weights():
            return False
        for table, key, old, new in changed:
            table.seen[key] = new
            if isinstance(old, Tensor) and id(old) not in self._weights.names:
                table.seen[key] = None
                self._ignored.add((table, key))
                self._idle.append((table, key))
        if swaps:
            self._weights.tensors = tensors
            self._weights.look()
        self._renew()
        return True

    def _is_as_good(self, old: Any, new: Any, swaps: dict[Any, Tensor]) -> bool:
        if old is new or type(old) is not type(new):
            return old is new
        if isinstance(old, tuple):
            pairs = zip(old, new, strict=False)
            return len(old) == len(new) and all(self._is_as_good(*pair, swaps) for pair in pairs)
        if not isinstance(old, Tensor):
            return is_atom(old) and old == new
        if (name := self._weights.names.get(id(old))) is None:
            return True
        swaps[name] = new
        trains = old.requires_grad or new.requires_grad
        return not trains and id(old) not in self._shared and have_same_form(old, new)
