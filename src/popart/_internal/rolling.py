"""How a loop that is recorded once gets at a stream or a remote buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from popart._internal.foresight import Access
from popart._internal.tables import Row, Table, as_tensor


class Passage:
    """Each method's lists are in the order of the last one's."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.carried: list[Tensor] = []
        self.sequences: list[Tensor] = []

    def enter(self, carried: list[Tensor], rows: list[Tensor]) -> Table:
        """The table that a trip works on."""
        raise NotImplementedError

    def leave(self, inner: Table) -> tuple[list[Tensor], list[Tensor]]:
        """What a trip hands to the next, and what it adds to the stacked results."""
        raise NotImplementedError

    def finish(self, carried: list[Tensor], stacked: list[Tensor]) -> None:
        raise NotImplementedError


class _Fixed(Passage):
    """All trips touch the same entries. Those that they write are carried."""

    def __init__(self, table: Table, stores: Sequence[bool], offsets: Sequence[int]) -> None:
        super().__init__(table)
        self._written = sorted({at for at, store in zip(offsets, stores, strict=True) if store})
        stored_first = dict(zip(reversed(offsets), reversed(stores), strict=True))
        # An entry that nothing reads need not be kept between runs.
        self.carried = [
            torch.zeros(table.spec.shape, dtype=table.spec.dtype)
            if stored_first[at]
            else table.entry(at)
            for at in self._written
        ]

    def enter(self, carried: list[Tensor], rows: list[Tensor]) -> Table:
        inner = self.table.copy()
        inner.rows.update(zip(self._written, carried, strict=True))
        return inner

    def leave(self, inner: Table) -> tuple[list[Tensor], list[Tensor]]:
        return [inner.entry(at) for at in self._written], []

    def finish(self, carried: list[Tensor], stacked: list[Tensor]) -> None:
        self.table.rows.update(zip(self._written, carried, strict=True))


class _Streamed(Passage):
    """No trip reads what the loop wrote. So loads are a sequence, and stores are stacked."""

    def __init__(self, table: Table, stores: Sequence[bool], offsets: Sequence[int]) -> None:
        super().__init__(table)
        self._count, trips = len(stores), len(offsets) // len(stores)
        self._loads = [turn for turn, store in enumerate(stores) if not store]
        self._stores = [turn for turn, store in enumerate(stores) if store]
        accesses = list(zip(offsets, list(stores) * trips, strict=True))
        self._written = [at for at, store in accesses if store]
        if self._loads:
            loaded = table.gather([at for at, store in accesses if not store])
            self.sequences = [loaded.unflatten(0, (trips, len(self._loads)))]
        if table.cursor is not None:
            table.cursor = (offsets[-1] + 1) % table.size

    def enter(self, carried: list[Tensor], rows: list[Tensor]) -> Table:
        spec = self.table.spec
        ring = Table(self._count, spec, lambda _: torch.zeros(spec.shape, dtype=spec.dtype), 0)
        ring.rows = {turn: Row(rows[0], at) for at, turn in enumerate(self._loads)}
        return ring

    def leave(self, inner: Table) -> tuple[list[Tensor], list[Tensor]]:
        return [], [inner.gather(self._stores)] if self._stores else []

    def finish(self, carried: list[Tensor], stacked: list[Tensor]) -> None:
        for source in (x.flatten(0, 1) for x in stacked):
            self.table.rows |= {at: Row(source, row) for row, at in enumerate(self._written)}


class _Whole(Passage):
    """Offsets are found at run time, in one tensor that has all the entries."""

    def __init__(self, table: Table, written: bool) -> None:
        super().__init__(table)
        self._written, self._whole = written, table.whole()
        self.carried = [self._whole] * written + self._cursor(table)

    def enter(self, carried: list[Tensor], rows: list[Tensor]) -> Table:
        inner = self.table.copy()
        inner.replace(carried[0] if self._written else self._whole)
        inner.cursor = None if inner.cursor is None else carried[-1]
        return inner

    def leave(self, inner: Table) -> tuple[list[Tensor], list[Tensor]]:
        return [inner.whole()] * self._written + self._cursor(inner), []

    def finish(self, carried: list[Tensor], stacked: list[Tensor]) -> None:
        if self._written:
            self.table.replace(carried[0])
        self.table.cursor = None if self.table.cursor is None else carried[-1]

    @staticmethod
    def _cursor(table: Table) -> list[Tensor]:
        return [] if table.cursor is None else [as_tensor(table.cursor)]


def passage(table: Table, trip: Sequence[Access], every: Sequence[Access], trips: int) -> Passage:
    """The cheapest that is right, given the table's accesses in one trip and, if known, in all."""
    stores = [access.stores for access in trip]
    if not all(access.certain for access in trip) or isinstance(table.cursor, Tensor):
        return _Whole(table, any(stores))
    if table.cursor is None:
        own, offsets = _offsets(table, trip), _offsets(table, every)
    else:
        offsets = [(table.cursor + turn) % table.size for turn in range(len(trip) * trips)]
        own = [] if len(trip) % table.size else offsets[: len(trip)]
    if own:
        return _Fixed(table, stores, own)
    written: set[int] = set()
    for at, store in zip(offsets, stores * trips, strict=False):
        if not store and at in written:
            return _Whole(table, True)
        written.update([at] * store)
    return _Streamed(table, stores, offsets) if offsets else _Whole(table, any(stores))


def _offsets(table: Table, accesses: Sequence[Access]) -> list[int]:
    """Empty unless all are known and in range."""
    known = [x.offset for x in accesses if x.offset is not None and 0 <= x.offset < table.size]
    return known if len(known) == len(accesses) else []
