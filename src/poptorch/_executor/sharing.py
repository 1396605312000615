"""Spares a compiled model its own copy of the weights that it only reads.

It uses a trainer's tensor that has the same value or, failing that, the host's memory. It behaves
as a copy would: whoever is about to change a shared tensor first makes the sharing end.
"""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor

from tremula._torch.storage import address, snapshot
from tremula.graph import Key
from tremula.program import Program
from tremula.runtime.state import State, plain_tensors

_FEWEST_BYTES_FROM_THE_HOST = 2**20
_trainers: weakref.WeakSet["SharingState"] = weakref.WeakSet()


class SharingState:
    """Fills and refills a State. Wrappers of one model have the same ``family``."""

    def __init__(
        self, program: Program, host: Mapping[str, Tensor], seed: int | None, family: object
    ) -> None:
        self._program, self._family = program, family
        changing = {*program.trainable, *program.written, *program.groups}
        self._only_read = program.state.keys() - changing
        self._names = {id(host[name]): name for name in program.state}
        self._shared: dict[str, Tensor] = {}
        self._lent: set[str] = set()
        self.borrowers: weakref.WeakSet[SharingState] = weakref.WeakSet()
        with plain_tensors():
            found = {name: self._find(name, host[name], host[name]) for name in program.state}
            self.state = State({name: host[name] for name, x in found.items() if x is None}, seed)
            self._share({name: x for name, x in found.items() if x is not None})
        if program.trainable:
            _trainers.add(self)

    def write(self, host: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
        """Take ``values``, which are those of the ``host`` tensors with the same names."""
        self.before_change(training=False)
        state, shared, own = self.state, {}, {}
        with plain_tensors():
            for name, value in values.items():
                held = state.plain(Key("state", name))
                found = None if held is None else self._find(name, host[name], value)
                if held is None or found is None or found.device != held.device:
                    own[name] = value
                elif found is not self._shared.get(name) or address(found) != address(held):
                    shared[name] = found
            self._stop_sharing(own.keys() & self._shared.keys())
            state.write({Key("state", name): value for name, value in own.items()})
            self._share(shared)

    def is_the_hosts(self, name: str, tensor: Tensor) -> bool:
        """Whether the State reads the very memory of the host's ``tensor``."""
        return name in self._shared and address(self._shared[name]) == address(tensor)

    def before_change(self, training: bool) -> None:
        """Inference wrappers of the same model are meant to follow its training."""
        for borrower in list(self.borrowers):
            if not training or borrower._family is not self._family:
                self.borrowers.discard(borrower)
                with plain_tensors():
                    borrower._stop_sharing(set(borrower._lent))

    def _find(self, name: str, tensor: Tensor, value: Tensor) -> Tensor | None:
        spec = self._program.state[name]
        if name not in self._only_read or (value.shape, value.dtype) != (spec.shape, spec.dtype):
            return None
        if self.is_the_hosts(name, value):
            return self._shared[name]
        for trainer in _trainers if not self._program.trainable else ():
            live = trainer._own_tensor(tensor)
            if live is not None and torch.equal(live, value.to(live.device)):
                trainer.borrowers.add(self)
                self._lent.add(name)
                return live
        self._lent.discard(name)
        # The engine would rather lay out a convolution's weight in its own way.
        worthwhile = value.nbytes >= _FEWEST_BYTES_FROM_THE_HOST and value.dim() < 4
        return snapshot(value.detach()) if worthwhile and value.is_contiguous() else None

    def _own_tensor(self, host: Tensor) -> Tensor | None:
        name = self._names.get(id(host))
        live = self.state.plain(Key("state", name)) if name and name not in self._shared else None
        return live if live is not None and live.dtype == host.dtype else None

    def _share(self, tensors: Mapping[str, Tensor]) -> None:
        self._shared |= tensors
        for lent in (False, True):
            part = {Key("state", n): x for n, x in tensors.items() if (n in self._lent) == lent}
            if part:
                self.state.share(part, steady=not lent)

    def _stop_sharing(self, names: set[str]) -> None:
        self._lent -= names
        for name in names:
            key, shared = Key("state", name), self._shared.pop(name, None)
            held = self.state.plain(key)
            if shared is not None and held is not None and address(held) == address(shared):
                self.state.share({key: held.clone()}, steady=True)
