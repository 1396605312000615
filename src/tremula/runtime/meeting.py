"""Where processes meet outside a step: they agree on numbers, and answer requests for state.

Reading state that is spread over processes is a collective, yet programs save checkpoints from
one process. So a reader brings a request, and the others answer it wherever they next meet: at
the start of a call, in popdist, or when they end. Every meeting opens with a message of
one length, so that any two match.
"""

import atexit
import contextlib
import contextvars
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tremula.errors import DeviceError
from tremula.runtime import process_group

_NUMBERS = 5
_NO_REQUEST = -1
_ITEMS = 2**32
_tickets = itertools.count()
_gathers: dict[int, Callable[[int], Tensor]] = {}
_dropped: set[int] = set()
"""The tickets whose owners have gone here. Another process may still ask for them."""
_announced: set[int] = set()
_apart = contextvars.ContextVar("apart", default=False)


def maximum(numbers: Sequence[int] = ()) -> list[int]:
    """Wait for all processes, and return the largest of each number."""
    if _apart.get():
        raise DeviceError(
            "This needs every instance, but only some run the function that execute_on_instances "
            "was given. Move it out of that function."
        )
    first, rest = numbers[:_NUMBERS], numbers[_NUMBERS:]
    left, dropped, *agreed = _meet([False, _dropped != _announced, *first])
    if left:
        raise DeviceError(
            "Another process has ended. All must call the model, and popdist, equally often."
        )
    if dropped:
        _forget_dropped()
    return agreed + (_largest(rest) if rest else [])


def broadcast(x: Tensor, root: int) -> Tensor:
    """Right after a meeting: a copy of process ``root``'s ``x``, on the host."""
    copy = torch.empty(x.shape, dtype=x.dtype, device="cpu")
    if root == dist.get_rank():
        copy.copy_(x)
    with reporting_failure():
        dist.broadcast(copy.view(-1).view(torch.uint8), root, process_group.group())
    return copy


class GatherOnRequest:
    """A collective that one process may ask for alone. All make these in the same order.

    ``gather`` is kept until every process has dropped this object, so it must not refer to it.
    """

    def __init__(self, gather: Callable[[int], Tensor]) -> None:
        self._ticket = next(_tickets)
        _gathers[self._ticket] = gather
        weakref.finalize(self, _dropped.add, self._ticket)
        atexit.unregister(leave)  # Registered last, it runs before the group is shut down.
        atexit.register(leave)

    def __call__(self, item: int) -> Tensor:
        request = self._ticket * _ITEMS + item
        _meet([], request)
        return _answer(request)


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """The other processes are waiting, so they answer requests but take part in nothing else."""
    token = _apart.set(True)
    try:
        yield
    finally:
        _apart.reset(token)


def leave() -> None:
    """Stay while another process reads our state, unless this one is ending with an error."""
    if _gathers and dist.is_initialized() and not hasattr(sys, "last_value"):
        with contextlib.suppress(DeviceError):  # Nobody is left to ask.
            _meet([True])


@contextlib.contextmanager
def reporting_failure() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(
            f"Another process has failed or stopped ({error}). Look for its error. All processes "
            "must call the model the same number of times."
        ) from error


def _largest(numbers: Sequence[int]) -> list[int]:
    message = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    with reporting_failure():
        dist.all_reduce(message, dist.ReduceOp.MAX, process_group.group())
    return message.tolist()


def _meet(numbers: list[int], request: int = _NO_REQUEST) -> list[int]:
    """Answer the highest request until that is our own, or there is none."""
    own = [request, *numbers, *[0] * (2 + _NUMBERS - len(numbers))]
    while True:
        highest, *agreed = _largest(own)
        if highest == request:
            return agreed[: len(numbers)]
        _answer(highest)


def _answer(request: int) -> Tensor:
    ticket, item = divmod(request, _ITEMS)
    if ticket not in _gathers:
        raise DeviceError(
            "Another process reads the state of a model that this one has not compiled. "
            "Compile the same models in every process, in the same order."
        )
    return _gathers[ticket](item)


def _forget_dropped() -> None:
    own = set(_dropped)
    everyone: list[Any] = [None] * dist.get_world_size()
    with reporting_failure():
        dist.all_gather_object(everyone, own, process_group.group())
    _announced.update(own)
    for ticket in own.intersection(*everyone):
        del _gathers[ticket]
        _dropped.remove(ticket)
        _announced.remove(ticket)
