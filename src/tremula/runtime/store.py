"""The tensors that an executable keeps between calls, apart from the user's own."""

import functools
import weakref
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from tremula._torch import collectives
from tremula.errors import InputError
from tremula.graph import Key
from tremula.runtime import off_chip
from tremula.runtime.lending import Gather
from tremula.transforms import shard
from tremula.transforms.layout import Layout, Life


class Store:
    def __init__(self, layout: Layout, folder: Path) -> None:
        self._plan = layout.plan
        self.slots = {key: slot for key, slot in layout.slots.items() if slot.life is Life.STORED}
        mapped = [
            k for k, slot in self.slots.items() if slot.off_chip and slot.device.type == "cpu"
        ]
        self._mapped = {key: index for index, key in enumerate(mapped)}
        self.tensors: dict[Key, Tensor] = {}
        self.edition = 0
        """Grows when a tensor moves, and when the host writes a weight or a buffer."""
        if mapped:
            self._file = off_chip.MappedTensors([self.slots[key].spec for key in mapped], folder)
            self.tensors.update(zip(mapped, self._file.tensors, strict=True))
        for key, slot in self.slots.items():
            if key not in self._mapped:
                empty = (
                    off_chip.pinned(slot.spec) if slot.off_chip else slot.spec.empty(slot.device)
                )
                self.tensors[key] = empty.zero_()
        this = weakref.proxy(self)  # No cycle, so that a dropped model frees its memory at once.
        self._gathers = {
            key: Gather(functools.partial(Store._gather, this, key))
            for key, slot in self.slots.items()
            if slot.whole is not None
        }

    def _gather(self, key: Key) -> Tensor:
        x = self.tensors[key].to(self.slots[key].device)
        return collectives.all_gather(x, self._plan.processes)

    def evict(self, keys: Iterable[Key]) -> None:
        """Let the off-chip tensors among ``keys`` leave memory."""
        for key in keys if self._mapped else ():
            if key in self._mapped:
                self._file.evict(self._mapped[key])

    def shape(self, key: Key) -> tuple[int, ...]:
        """The shape that ``read`` returns and ``write`` takes."""
        slot = self.slots[key]
        return slot.spec.shape[1:] if slot.per_replica else (slot.whole or slot.spec).shape

    def read(self, key: Key) -> Tensor:
        """A copy on the host, as the first replica has it. For a shard, a collective."""
        slot, x = self.slots[key], self.tensors[key]
        if slot.whole is not None:
            x = shard.unflatten(self._gathers[key](), slot.whole)
        x = x[0] if slot.per_replica else x
        copy = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)
        self.evict([key])
        return copy

    def validate(self, key: Key, x: Tensor) -> None:
        if tuple(x.shape) != self.shape(key):
            raise InputError(
                f"{key.name} had shape {list(self.shape(key))} when the model was compiled, but "
                f"now has shape {list(x.shape)}. Compile the model again to change it."
            )

    def write(self, key: Key, x: Tensor) -> None:
        slot, x = self.slots[key], x.detach()
        if slot.whole is not None:
            x = shard.split(x, slot.whole, self._plan.processes)[self._plan.process_index]
        self.tensors[key].copy_(x)
        self.edition += key.kind == "state"
        self.evict([key])

    def move(self, to_host: bool) -> None:
        """Free the devices' memory, or take it again."""
        self.edition += 1
        for key, slot in self.slots.items():
            if not slot.off_chip:
                self.tensors[key] = self.tensors[key].to("cpu" if to_host else slot.device)
