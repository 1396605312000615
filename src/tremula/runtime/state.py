"""State: weights, buffers, optimiser state and counters, under any number of executables."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tremula.cache import folder_for
from tremula.errors import InputError
from tremula.graph import Key, Spec
from tremula.plan import Plan
from tremula.runtime import off_chip, team
from tremula.runtime.interrupts import DeferredInterrupt
from tremula.runtime.meeting import GatherOnRequest
from tremula.runtime.pieces import Piece, Store
from tremula.transforms.layout import DYNAMIC_SCALE, Given, Slot

KINDS = ("state", "optimizer", "accumulator", DYNAMIC_SCALE.kind)
"""The slots that a State holds. Accumulators are zero between calls, so they can be shared."""
Derived = weakref.WeakValueDictionary[Key, Tensor]


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """State must not depend on the modes that the caller happens to be in."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class State:
    """It holds each tensor once for each rank, in the form that the last executable to run needed.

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
        self._store = Store()
        self.tensors, self.slots = self._store.tensors, self._store.slots
        self._derived: dict[int, Derived] = defaultdict(weakref.WeakValueDictionary)
        self.edition = 0
        """Grows when a tensor is replaced, or what was derived is out of date."""
        self.changing: set[Key] = set()
        self._sources: set[Key] = set()  # Of what is derived.
        self._settled: set[Key] = set()
        self._borrowed: dict[Key, Tensor] = {}
        self._gather: GatherOnRequest | None = None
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

    def share(self, tensors: Mapping[Key, Tensor], steady: bool = False) -> None:
        """Like ``borrow``, for tensors that are only read. One whose form would not do is copied
        once, and let go."""
        self.borrow(tensors, steady)
        for key in tensors:
            del self._borrowed[key]

    def plain(self, key: Key) -> Tensor | None:
        """The stored tensor itself, if it is whole, on chip, and the same for all replicas."""
        slot = self.slots[key]
        return None if slot.part or slot.per_replica or slot.off_chip else self.tensors[key]

    # For the host

    def read(self, key: Key) -> Tensor:
        """A copy on the host, as the first replica has it. Other processes may have to answer."""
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
                self._store.put(key, x.detach())
            self.copy_out(self.mirrored(tensors))
            self._outdate(tensors)

    def leave_devices(self) -> None:
        """Move to the host. An executable's next call brings back what it needs."""
        with plain_tensors():
            self.edition += self._store.leave_devices()

    # For executables

    @property
    def derived(self) -> Derived:
        """What this rank has made from unchanging weights, such as their packed forms."""
        return self._derived[team.index()]

    def given(self) -> Given:
        strides = {
            key.name: (slot.whole or slot.spec).dense().strides
            for key in self._settled
            if key.kind == "state" and not (slot := self.slots[key]).per_replica
        }
        return Given(strides, frozenset(self.changing))

    def bind(self, slots: Mapping[Key, Slot], plan: Plan) -> dict[Key, Tensor]:
        """A rank's tensors for ``slots``, rearranged where they must be. New ones hold zeros."""
        return team.meet(slots, lambda ranks: self._bind(ranks, plan))

    def declare(self, written: Collection[Key], sources: Collection[Key]) -> None:
        """An executable changes ``written``, and derives values from ``sources``."""
        self.edition += not self.changing.issuperset(written)
        self.changing.update(written)
        self._sources.update(sources)

    def mirrored(self, keys: Iterable[Key]) -> list[Key]:
        """The borrowed ones whose form would not do, and so have a working copy."""
        borrowed = (key for key in keys if key in self._borrowed)
        return [k for k in borrowed if any(x is not self._borrowed[k] for _, x in self._store[k])]

    def copy_in(self, mirrored: Iterable[Key]) -> None:
        for key in mirrored:
            self._store.put(key, self._borrowed[key])

    def copy_out(self, mirrored: Iterable[Key]) -> None:
        for key in mirrored:
            self._borrowed[key].copy_(self._get(key))
            self.evict([key])

    def evict(self, keys: Iterable[Key]) -> None:
        """Let the off-chip tensors among ``keys`` leave memory."""
        self._store.evict(keys)

    def _hold(self, key: Key, x: Tensor) -> None:
        self._store[key] = [Piece(Slot(Spec.of(x), x.device), x)]

    def _outdate(self, keys: Iterable[Key]) -> None:
        if not self._sources.isdisjoint(keys):
            self._derived.clear()
            self._sources.clear()
            self.edition += 1

    def _bind(self, ranks: Sequence[Mapping[Key, Slot]], plan: Plan) -> list[dict[Key, Tensor]]:
        found = {key: self._aliases(key, [slots[key] for slots in ranks]) for key in ranks[0]}
        wanted = [{key: slots[key] for key in slots if not found[key]} for slots in ranks]
        mapped = [off_chip.allocate_mapped(slots, folder_for(plan.tuning)) for slots in wanted]
        self._settled.update(found)
        self.edition += bool(wanted[0])
        for key in wanted[0]:
            new = [
                Piece(slots[key], files[key] if key in files else off_chip.allocate(slots[key]))
                for slots, files in zip(wanted, mapped, strict=True)
            ]
            with DeferredInterrupt():
                self._move(key, new)
            found[key] = [piece.tensor for piece in new]
        return [{key: found[key][rank] for key in found} for rank in range(len(ranks))]

    def _aliases(self, key: Key, slots: Sequence[Slot]) -> list[Tensor]:
        """The stored tensors if they can serve as ``slots``, and otherwise none."""
        pieces, found = self._store[key], []
        # Fewer ranks may use the first ones' copies, unless that would leave the others behind.
        if len(pieces) < len(slots) or (len(pieces) > len(slots) and slots[0].written):
            return []
        for (held, x), slot in zip(pieces, slots, strict=False):
            if held.per_replica != slot.per_replica:
                x = x[0] if held.per_replica else x[None]
                held = replace(held, spec=Spec.of(x), per_replica=slot.per_replica)
            if held != slot and replace(held, spec=Spec.of(x)) != slot:
                return []
            found.append(x)
        return found

    def _move(self, key: Key, new: Sequence[Piece]) -> None:
        def forms(pieces: Sequence[Piece]) -> list[object]:
            return [(slot.spec.shape, slot.part) for slot, _ in pieces]

        old, whole = self._store[key], None
        if not old or key.kind == "accumulator":
            for piece in (piece for piece in new if not piece.slot.mapped):
                piece.tensor.zero_()
        elif key in self._borrowed:
            whole = self._borrowed[key]
        elif forms(old) == forms(new):
            for source, target in zip(old, new, strict=True):
                target.tensor.copy_(source.ready())
        else:
            whole = self._get(key)
        self._store[key] = new
        if whole is not None:
            self._store.put(key, whole)
        if any(slot.part for slot, _ in (*old, *new)):  # The same name now means other rows.
            self._outdate([key])
        if self._store.spread and self._gather is None:
            self._gather = GatherOnRequest(self._store.gather)
            weakref.finalize(self, self._store.abandon).atexit = False
        self.evict([key])

    def _get(self, key: Key) -> Tensor:
        found = self._store.get(key)
        if isinstance(found, int):
            assert self._gather is not None
            return self._gather(found)
        return found
