"""Table: a stream or a remote buffer, as the values that a trace has put in it so far.

An entry at a known offset is a value of its own, so reading or replacing it copies nothing.
"""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tremula._torch.tracing import real_tensors
from tremula.graph import Spec

_MOST_RUNS = 8
Offset = int | Tensor


class Row(NamedTuple):
    source: Tensor
    at: int


class Table:
    def __init__(
        self,
        size: int,
        spec: Spec,
        base: Tensor | Callable[[int], Tensor],
        cursor: Offset | None = None,
    ) -> None:
        """``base`` has the entries that have not been replaced, stacked or by their offsets.

        With a ``cursor`` it is a ring: each access takes the next entry, whatever its offset.
        """
        self.size, self.spec, self.base, self.cursor = size, spec, base, cursor
        self.rows: dict[int, Tensor | Row] = {}

    def copy(self) -> "Table":
        other = copy.copy(self)
        other.rows = dict(self.rows)
        return other

    def entry(self, offset: int) -> Tensor:
        found = self._find(offset)
        return found.source[found.at] if isinstance(found, Row) else found

    def load(self, offset: Offset) -> Tensor:
        offset = self._advance(offset)
        if isinstance(offset, int):
            return self.entry(offset)
        return self.whole().index_select(0, offset.reshape(1).long()).squeeze(0)

    def store(self, offset: Offset, x: Tensor) -> None:
        offset = self._advance(offset)
        if isinstance(offset, int):
            self.rows[offset] = x
        else:
            self.replace(self.whole().index_copy(0, offset.reshape(1).long(), x.unsqueeze(0)))

    def whole(self) -> Tensor:
        if self.rows or not isinstance(self.base, Tensor):
            return self.gather(range(self.size))
        return self.base

    def replace(self, whole: Tensor) -> None:
        self.base, self.rows = whole, {}

    def gather(self, offsets: Sequence[int]) -> Tensor:
        """Those entries, stacked. Neighbouring rows of one tensor are a slice of it."""
        found = [self._find(offset) for offset in offsets]
        rows = [x if isinstance(x, Row) else Row(x.unsqueeze(0), 0) for x in found]
        runs: list[tuple[Tensor, int, int]] = []
        for source, at in rows:
            continues = runs and runs[-1][0] is source and runs[-1][2] == at
            runs.append((source, runs.pop()[1] if continues else at, at + 1))
        if len(runs) > _MOST_RUNS and all(source is rows[0].source for source, _ in rows):
            with real_tensors():
                positions = torch.tensor([at for _, at in rows])
            return rows[0].source.index_select(0, positions)
        parts = [x if end - start == len(x) else x[start:end] for x, start, end in runs]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _find(self, offset: int) -> Tensor | Row:
        if offset in self.rows:
            return self.rows[offset]
        return Row(self.base, offset) if isinstance(self.base, Tensor) else self.base(offset)

    def _advance(self, offset: Offset) -> Offset:
        if self.cursor is None:
            return offset
        offset, self.cursor = self.cursor, (self.cursor + 1) % self.size
        return offset


def as_tensor(offset: Offset) -> Tensor:
    return offset if isinstance(offset, Tensor) else torch.full((), offset, dtype=torch.int64)
