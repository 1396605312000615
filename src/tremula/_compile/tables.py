"""The places in which Python keeps things: dictionaries, lists, attributes and closures' cells."""

import contextvars
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import getitem, is_
from typing import Any, NamedTuple

import numpy as np

ABSENT: Any = object()


class Slots(Mapping[str, Any]):
    """The attributes of an object without a ``__dict__``."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner, self._names = owner, tuple(names)

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self._owner, name)
        except (AttributeError, ValueError):  # The second is from an empty cell.
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def is_full(self) -> bool:
        return len(self) == len(self._names)


class Table:
    """One object's places, and what a capture found in those that it may have read."""

    def __init__(self, live: Any, source: str | None, owner: Any = None) -> None:
        """With an ``owner``, the places are written as its attributes."""
        self.live, self.source, self._owner = live, source, owner
        self.before = self.copy()
        self.seen: dict[Any, Any] = {}
        self.lines: dict[Any, str | None] = {}
        """For each of those, the user's line that first named it."""
        self.whole = False
        """Whether it is a container, whose every item and whose length may have been read."""

    def copy(self) -> dict[Any, Any]:
        live = self.live
        if isinstance(live, list):
            return dict(enumerate(list.__iter__(live)))
        return dict(dict.items(live) if isinstance(live, dict) else live)

    def get(self, key: Any) -> Any:
        if isinstance(self.live, list):
            return self.live[key] if key < len(self.live) else ABSENT
        return (dict if isinstance(self.live, dict) else type(self.live)).get(
            self.live, key, ABSENT
        )

    def put(self, key: Any, item: Any) -> None:
        if self._owner is not None:
            base: Any = type if isinstance(self._owner, type) else object
            if item is ABSENT:
                base.__delattr__(self._owner, key)
            else:
                base.__setattr__(self._owner, key, item)
        elif item is not ABSENT:
            self.live[key] = item
        else:
            self.live.pop(key, None)

    def changes(self) -> dict[Any, Any]:
        """What the places that differ from ``before`` now hold."""
        now, before = self.copy(), self.before
        items = ((key, now.get(key, ABSENT)) for key in before | now)
        return {key: item for key, item in items if item is not before.get(key, ABSENT)}

    def restore(self, changes: Iterable[Any]) -> None:
        if isinstance(self.live, list):
            self.live[:] = self.before.values()
        else:
            for key in changes:
                self.put(key, self.before.get(key, ABSENT))

    def place(self, key: Any) -> tuple[int, Any]:
        """Names a place across captures."""
        return id(self.live if self._owner is None else self._owner), key


class Unchanged:
    """Checks that places hold the same objects as they did, at the speed of C."""

    def __init__(self, places: Iterable[tuple[Any, Any, Any]], sized: Iterable[Any]) -> None:
        """Each of ``places`` is a container, a key and an item."""
        self._holders, self._keys, self._items = [*zip(*places, strict=True)] or [(), (), ()]
        self._sized = list(sized)
        self._sizes = list(map(len, self._sized))

    def __call__(self) -> bool:
        try:
            return list(map(len, self._sized)) == self._sizes and all(
                map(is_, map(getitem, self._holders, self._keys), self._items)
            )
        except LookupError:
            return False


class Contents(NamedTuple):
    """How to copy what an object holds out of Python's sight, and how to put that back."""

    get: Callable[[Any], Any]
    put: Callable[[Any, Any], Any]
    draws: bool = False
    """It is a random generator: only changing it matters, and not reading it."""


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _overwrite(array: np.ndarray, contents: tuple[Any, bytes]) -> None:
    array[...] = np.frombuffer(contents[1], array.dtype).reshape(array.shape)


def _set_legacy_state(generator: Any, state: tuple[Any, ...]) -> None:
    generator.set_state((state[0], np.frombuffer(state[1], np.uint32), *state[2:]))


def _legacy_state(generator: Any) -> tuple[Any, ...]:
    kind, key, *rest = generator.get_state()
    return kind, key.tobytes(), *rest


CONTENTS: dict[type, Contents] = {
    set: Contents(frozenset, _refill),
    deque: Contents(tuple, _refill),
    bytearray: Contents(bytes, _refill),
    np.ndarray: Contents(lambda array: (array.shape, array.tobytes()), _overwrite),
    contextvars.ContextVar: Contents(lambda variable: variable.get(None), lambda v, x: v.set(x)),
    random.Random: Contents(random.Random.getstate, random.Random.setstate, draws=True),
    np.random.RandomState: Contents(_legacy_state, _set_legacy_state, draws=True),
    np.random.Generator: Contents(
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
        draws=True,
    ),
}


def equal(old: Any, new: Any) -> bool:
    try:
        return old is new or bool(old == new)
    except (RuntimeError, ValueError):  # Arrays that are not the same object.
        return False
