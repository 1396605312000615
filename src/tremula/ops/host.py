"""Calls to Python from inside a running step."""

import contextlib
import contextvars
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from tremula._torch.tracing import current_tracer, real_tensors
from tremula.errors import InputError, user_source
from tremula.graph import Spec
from tremula.ops.control import guard
from tremula.ops.primitives import define, primitives

HostFunction = Callable[..., Sequence[Tensor]]
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class _Registered:
    function: HostFunction
    dtypes: tuple[torch.dtype, ...]
    source: str | None


_registered: "weakref.WeakValueDictionary[int, _Registered]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_standing_in = contextvars.ContextVar("standing_in", default=False)


def host_call(
    function: HostFunction, inputs: Sequence[Tensor], results: Sequence[Spec]
) -> list[Tensor]:
    """Run ``function(*inputs)`` on real CPU tensors, for every micro-batch of every replica.

    It returns one tensor for each of ``results``. No gradient passes through it, and it runs
    only if something uses a result, and not in a branch that is not taken.
    """
    tracer = current_tracer()
    if tracer is None:
        return list(function(*inputs))
    if (taken := guard()) is not None:
        function, inputs = _skippable(function, results), [taken, *inputs]
    number = next(_numbers)
    entry = _registered[number] = _Registered(
        function, tuple(x.dtype for x in inputs), user_source()
    )
    tracer.keep_alive.append(entry)
    with real_tensors():
        handle = torch.tensor([number])  # Data, so that compiled code can be cached.
    like = [torch.empty(spec.shape, dtype=spec.dtype) for spec in results]
    return primitives.host_call([x.detach() for x in inputs], handle, like)


def rehearse(function: Callable[..., Result], inputs: Sequence[Tensor]) -> Result:
    """During capture, really run ``function`` on zeros, to learn the shapes of its results."""
    with real_tensors(), torch.no_grad():
        zeros = [torch.zeros(x.shape, dtype=x.dtype) for x in inputs]
        return contextvars.Context().run(function, *zeros)


@contextlib.contextmanager
def without_the_host() -> Iterator[None]:
    """For a run that will be undone: the user's functions, which have effects, are not called."""
    token = _standing_in.set(True)
    try:
        yield
    finally:
        _standing_in.reset(token)


def _stand_in(inputs: list[Tensor], like: Tensor) -> Tensor:
    """Floats that follow from the inputs, so that a fault in those shows."""
    if not like.is_floating_point():
        return torch.zeros_like(like)
    size = sum(float(x.float().abs().mean()) for x in inputs if x.numel())
    pattern = torch.linspace(0.25, 0.75, like.numel()).view(like.shape)
    return torch.empty_like(like).copy_(pattern * (size + 1) / (size + 2))


def _skippable(function: HostFunction, results: Sequence[Spec]) -> HostFunction:
    def run(taken: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return function(*inputs) if taken else [spec.empty().zero_() for spec in results]

    return run


def _run(inputs: list[Tensor], handle: Tensor, results: list[Tensor]) -> list[Tensor]:
    if _standing_in.get():
        return [_stand_in(inputs, like) for like in results]
    entry = _registered[int(handle)]
    arguments = (x.to("cpu", t, copy=True) for x, t in zip(inputs, entry.dtypes, strict=True))
    with torch.no_grad():
        returned = entry.function(*arguments)
    if (shapes := [x.shape for x in returned]) != (expected := [x.shape for x in results]):
        raise InputError(
            f"A function on the host returned shapes {shapes}, but {expected} at compilation. "
            "Pad its results, so that their shapes never change.",
            entry.source,
        )
    return [torch.empty_like(like).copy_(x) for like, x in zip(results, returned, strict=True)]


define(
    "host_call(Tensor[] inputs, Tensor function, Tensor[] results) -> Tensor[]",
    lambda _, __, results: list(map(torch.empty_like, results)),
    _run,
)
