"""State: weights, buffers, optimiser state and counters, under any number of executables."""

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from tremula._torch import collectives
from tremula.cache import folder_for
from tremula.errors import InputError
from tremula.graph import Key, Spec
from tremula.plan import Plan
from tremula.runtime import off_chip
from tremula.runtime.interrupts import DeferredInterrupt
from tremula.runtime.lending import Gather
from tremula.transforms import shard
from tremula.transforms.layout import DYNAMIC_SCALE, Given, Slot

KINDS = ("state", "optimizer", "accumulator", DYNAMIC_SCALE.kind)
"""The slots that a State holds. Accumulators are zero between calls, so they can be shared."""
_CPU = torch.device("cpu")


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """State must not depend on the modes that the caller happens to be in."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class State:
    """It holds each tensor once, in the form that the last executable to run needed.

    With ``borrow`` it works in the caller's own tensors, and results stay on their device.
    Otherwise it works in copies, and results come to the host.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], seed: int | None = None, borrow: bool = False
    ) -> None:
        self.seed = torch.initial_seed() if seed is None else seed
        self.micro_batches = 0
        """How many have drawn random numbers from the seed."""
        self.updates = 0
        self.borrows = borrow
        self.tensors: dict[Key, Tensor] = {}
        self.slots: dict[Key, Slot] = {}
        self.derived: weakref.WeakValueDictionary[Key, Tensor] = weakref.WeakValueDictionary()
        """What executables have made from unchanging weights, such as their packed forms."""
        self.edition = 0
        """Grows when a tensor is replaced, or what was derived is out of date."""
        self.changing: set[Key] = set()
        self._sources: set[Key] = set()  # Of what is derived.
        self._settled: set[Key] = set()
        self._borrowed: dict[Key, Tensor] = {}
        self._gathers: dict[Key, Gather] = {}
        self._plan: Plan | None = None
        named = {Key("state", name): x for name, x in weights.items()}
        if borrow:
            self.borrow(named)
            return
        with plain_tensors():
            for key, x in named.items():
                self._hold(key, x.detach().clone())

    def borrow(self, tensors: Mapping[Key, Tensor], steady: bool = False) -> None:
        """Work in these very tensors from now on.

        With ``steady``, the caller promises to borrow them again after changing them, which lets
        executables keep what they derive from them.
        """
        with plain_tensors():
            for key, x in tensors.items():
                self._borrowed[key] = x.detach()
                self._hold(key, self._borrowed[key])
        self._settled.update(tensors)
        self.changing.update(() if steady else tensors)
        self._outdate(tensors)
        self.edition += 1

    def forget(self, keys: Iterable[Key]) -> None:
        """Let go of tensors that no executable will use again."""
        for key in list(keys):
            for table in (self.tensors, self.slots, self._borrowed, self._gathers):
                table.pop(key, None)
            self._settled.discard(key)
        self.edition += 1

    # For the host

    def read(self, key: Key) -> Tensor:
        """A copy on the host, as the first replica has it. For a shard, a collective."""
        with plain_tensors():
            x = self._borrowed[key] if key in self._borrowed else self._get(key)
            copy = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)
        self.evict([key])
        return copy

    def write(self, tensors: Mapping[Key, Tensor]) -> None:
        """All of them, or none."""
        for key, x in tensors.items():
            if key not in self.slots:
                raise InputError(f"The compiled model has no {key.kind} named {key.name}.")
            if tuple(x.shape) != (shape := self.slots[key].host_shape):
                raise InputError(
                    f"{key.name} had shape {list(shape)} when the model was compiled, but "
                    f"now has shape {list(x.shape)}. Compile the model again to change it."
                )
        with plain_tensors(), DeferredInterrupt():
            for key, x in tensors.items():
                self._put(key, x.detach())
            self.copy_out(self.mirrored(tensors))
            self._outdate(tensors)

    def leave_devices(self) -> None:
        """Move to the host. An executable's next call brings back what it needs."""
        with plain_tensors():
            for key, slot in self.slots.items():
                if not slot.off_chip and slot.device.type != "cpu":
                    self.tensors[key] = self.tensors[key].to(_CPU)
                    self.slots[key] = replace(slot, device=_CPU)
                    self.edition += 1

    # For executables

    def given(self) -> Given:
        strides = {
            key.name: Spec.of(torch.empty_like(spec.empty("meta"))).strides
            for key in self._settled
            if key.kind == "state" and not self.slots[key].per_replica
            for spec in [self.slots[key].whole or self.slots[key].spec]
        }
        return Given(strides, frozenset(self.changing))

    def bind(self, slots: Mapping[Key, Slot], plan: Plan) -> dict[Key, Tensor]:
        """The tensors for ``slots``, rearranged where they must be. New ones hold zeros."""
        found = {k: x for k, slot in slots.items() if (x := self._alias(k, slot)) is not None}
        wanted = {key: slot for key, slot in slots.items() if key not in found}
        mapped = off_chip.allocate_mapped(wanted, folder_for(plan.tuning))
        self._settled.update(slots)
        self.edition += bool(wanted)
        for key, slot in wanted.items():
            new = found[key] = mapped[key] if slot.mapped else off_chip.allocate(slot)
            with DeferredInterrupt():
                self._move(key, new, slot, plan)
        return found

    def declare(self, written: Collection[Key], sources: Collection[Key]) -> None:
        """An executable changes ``written``, and derives values from ``sources``."""
        self.edition += not self.changing.issuperset(written)
        self.changing.update(written)
        self._sources.update(sources)

    def mirrored(self, keys: Iterable[Key]) -> list[Key]:
        """The borrowed ones whose form would not do, and so have a working copy."""
        return [k for k in keys if self._borrowed.get(k, self.tensors[k]) is not self.tensors[k]]

    def copy_in(self, mirrored: Iterable[Key]) -> None:
        for key in mirrored:
            self._put(key, self._borrowed[key])

    def copy_out(self, mirrored: Iterable[Key]) -> None:
        for key in mirrored:
            self._borrowed[key].copy_(self._get(key))
            self.evict([key])

    def evict(self, keys: Iterable[Key]) -> None:
        """Let the off-chip tensors among ``keys`` leave memory."""
        for key in keys:
            if self.slots[key].mapped:
                off_chip.evict(self.tensors[key])

    def _hold(self, key: Key, x: Tensor) -> None:
        self.tensors[key], self.slots[key] = x, Slot(Spec.of(x), x.device)

    def _outdate(self, keys: Iterable[Key]) -> None:
        if not self._sources.isdisjoint(keys):
            self.derived.clear()
            self._sources.clear()
            self.edition += 1

    def _alias(self, key: Key, slot: Slot) -> Tensor | None:
        """The stored tensor, if it can serve as ``slot``."""
        if (held := self.slots.get(key)) is None or held == slot:
            return self.tensors.get(key)
        x = self.tensors[key]
        if held.per_replica != slot.per_replica:
            x = x[0] if held.per_replica else x[None]
        return x if replace(held, spec=Spec.of(x), per_replica=slot.per_replica) == slot else None

    def _move(self, key: Key, new: Tensor, slot: Slot, plan: Plan) -> None:
        held, old = self.slots.get(key), None
        if held is None:
            if not slot.mapped:
                new.zero_()
        elif (held.spec.shape, held.whole) == (slot.spec.shape, slot.whole):
            new.copy_(self._borrowed.get(key, self.tensors[key]))
        else:
            old = self._borrowed[key] if key in self._borrowed else self._get(key)
        self.tensors[key], self.slots[key] = new, slot
        if slot.whole is not None:
            self._plan = plan
            this = weakref.proxy(self)  # No cycle, so that a dropped model is freed at once.
            self._gathers[key] = Gather(functools.partial(State._gather, this, key, plan.processes))
        if old is not None:
            self._put(key, old)
        self.evict([key])

    def _gather(self, key: Key, processes: int) -> Tensor:
        return collectives.all_gather(self.tensors[key].to(self.slots[key].device), processes)

    def _get(self, key: Key) -> Tensor:
        slot, x = self.slots[key], self._ready(key)
        if slot.whole is not None:
            x = shard.unflatten(self._gathers[key](), slot.whole)
        return x[0] if slot.per_replica else x

    def _put(self, key: Key, x: Tensor) -> None:
        if (whole := self.slots[key].whole) is not None:
            assert self._plan is not None
            x = shard.split(x, whole, self._plan.processes)[self._plan.process_index]
        self._ready(key).copy_(x)
        self.evict([key])

    def _ready(self, key: Key) -> Tensor:
        """A GPU may still be copying to or from pinned memory."""
        slot = self.slots[key]
        if slot.off_chip and slot.device.type == "cuda" and torch.cuda.is_initialized():
            torch.cuda.synchronize(slot.device)
        return self.tensors[key]
