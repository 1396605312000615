"""Lets some processes read sharded state while the others wait for them.

A read is a collective, yet programs save checkpoints from one process. So the waiting processes
take part on request: each round, all agree on the highest ticket that anybody wants, and read it.
"""

import contextlib
import contextvars
import itertools
import weakref
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from tremula.errors import DeviceError

_NOTHING = -1
_tickets = itertools.count()
_gathers: "weakref.WeakValueDictionary[int, Gather]" = weakref.WeakValueDictionary()
_asking = contextvars.ContextVar("asking", default=False)


class Gather:
    """One sharded tensor's collective. Every process makes them in the same order."""

    def __init__(self, collective: Callable[[], torch.Tensor]) -> None:
        self.collective, self._ticket = collective, next(_tickets)
        _gathers[self._ticket] = self

    def __call__(self) -> torch.Tensor:
        if _asking.get():
            _serve_until(self._ticket)
        return self.collective()


@contextlib.contextmanager
def shards_on_request() -> Iterator[None]:
    """Every process enters, and may read alone inside. They leave together."""
    token = _asking.set(True)
    try:
        yield
    finally:
        _asking.reset(token)
    _serve_until(_NOTHING)


def _serve_until(wanted: int) -> None:
    while True:
        highest = torch.tensor(wanted, device="cpu")
        dist.all_reduce(highest, dist.ReduceOp.MAX)
        if (ticket := int(highest)) == wanted:
            return
        if (gather := _gathers.get(ticket)) is None:
            raise DeviceError(
                "Another process reads sharded state of a model that this one has dropped. "
                "Keep the model on every process until its state is saved."
            )
        gather.collective()
