"""Where a State's tensors are: a piece in each of this process's ranks, and in other processes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tremula.errors import DeviceError
from tremula.graph import Key
from tremula.runtime import meeting, off_chip
from tremula.transforms.layout import Slot
from tremula.transforms.parts import Part

_CPU = torch.device("cpu")


class Piece(NamedTuple):
    slot: Slot
    tensor: Tensor

    def ready(self) -> Tensor:
        """A GPU may still be copying to or from pinned memory."""
        if self.slot.off_chip and self.slot.device.type == "cuda" and torch.cuda.is_initialized():
            torch.cuda.synchronize(self.slot.device)
        return self.tensor


class Store:
    def __init__(self) -> None:
        self.slots: dict[Key, Slot] = {}
        self.tensors: dict[Key, Tensor] = {}
        """Like ``slots``, those of the first rank."""
        self._pieces: dict[Key, Sequence[Piece]] = {}
        self.spread: dict[tuple[Key, Part, int], int] = {}
        """The ways in which tensors have been spread over processes of so many ranks. All
        processes number them alike."""

    def __getitem__(self, key: Key) -> Sequence[Piece]:
        return self._pieces.get(key, ())

    def __setitem__(self, key: Key, pieces: Sequence[Piece]) -> None:
        self._pieces[key], (self.slots[key], self.tensors[key]) = pieces, pieces[0]
        if (part := self.slots[key].part) and part.ranks > len(pieces):
            self.spread.setdefault((key, part, len(pieces)), len(self.spread))

    def put(self, key: Key, x: Tensor) -> None:
        for piece in self[key]:
            piece.ready().copy_(piece.slot.part.take(x) if piece.slot.part else x)
        self.evict([key])

    def get(self, key: Key) -> Tensor | int:
        """The tensor as the first replica has it, or the number by which to ``gather`` it."""
        pieces = self[key]
        if (part := pieces[0].slot.part) is None:
            return pieces[0].ready()[0] if pieces[0].slot.per_replica else pieces[0].ready()
        ranks = range(part.rank, part.rank + len(pieces))
        whole = part.assemble(ranks, lambda rank: pieces[ranks.index(rank)].ready().cpu())
        return self.spread[key, part, len(pieces)] if whole is None else whole

    def gather(self, number: int) -> Tensor:
        """A collective of all processes."""
        key, part, each = list(self.spread)[number]

        def fetch(rank: int) -> Tensor:
            if rank // each == dist.get_rank():
                return meeting.broadcast(self._stored(key, replace(part, rank=rank)), rank // each)
            return meeting.broadcast(part.stored.empty("meta"), rank // each)

        whole = part.assemble(range(part.ranks), fetch)
        assert whole is not None
        self.evict([key])
        return whole

    def evict(self, keys: Iterable[Key]) -> None:
        """Let the off-chip tensors among ``keys`` leave memory."""
        for slot, tensor in (piece for key in keys for piece in self[key]):
            if slot.mapped:
                off_chip.evict(tensor)

    def leave_devices(self) -> bool:
        """Move to the host. Returns whether anything moved."""
        keys = [k for k, s in self.slots.items() if not s.off_chip and s.device.type != "cpu"]
        for key in keys:
            self[key] = [Piece(replace(slot, device=_CPU), x.to(_CPU)) for slot, x in self[key]]
        return bool(keys)

    def abandon(self) -> None:
        """The State has gone. Keep only what another process may still ask for."""
        wanted = {key for key, *_ in self.spread if key.kind != "accumulator"}
        for key in self.slots.keys() - wanted:
            del self.slots[key], self.tensors[key], self._pieces[key]
        self.leave_devices()

    def _stored(self, key: Key, part: Part) -> Tensor:
        """An executable that only this process runs may have made the tensor whole since."""
        for piece in self[key]:
            if piece.slot.part == part:
                return piece.ready()
        if not self[key] or isinstance(whole := self.get(key), int):
            raise DeviceError(
                f"Another process reads {key.name}, which this one has since divided in another "
                "way. Run the models that share it in the same order in every process."
            )
        return part.take(whole).to(part.whole.dtype)
