"""What operators know about the model that is being compiled."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor

from poptorch._errors import create_error
from poptorch.options import Options


@dataclass
class Compilation:
    options: Options
    training: bool
    inputs: Sequence[Tensor]
    overlapped_inputs: list[Tensor] = field(default_factory=list)
    overlapped_outputs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """What was given to ``set_overlap_for_output``, and what it returned."""
    in_multi_conv: bool = False


_current: ContextVar[Compilation | None] = ContextVar("poptorch_compilation", default=None)


def current() -> Compilation | None:
    return _current.get()


@contextlib.contextmanager
def compiling(compilation: Compilation) -> Iterator[None]:
    token = _current.set(compilation)
    try:
        yield
    finally:
        _current.reset(token)


def require_tensor(value: object, demand: str) -> None:
    if not isinstance(value, Tensor):
        raise create_error(f"{demand}. {type(value)} is not supported.")
