"""What operators know about the model that is being compiled."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor

from poptorch._errors import create_error
from poptorch.options import Options
from tremula.errors import user_source
from tremula.report import Hint


@dataclass
class Compilation:
    options: Options
    training: bool
    inputs: Sequence[Tensor]
    hints: list[Hint]
    overlapped_inputs: list[Tensor] = field(default_factory=list)
    overlapped_outputs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """What was given to ``set_overlap_for_output``, and what it returned."""
    in_multi_conv: bool = False
    loss_marked_by_user: bool = False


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


def note_hint(name: str, value: object = "") -> None:
    """Tell the report about a hint inside the model."""
    if compilation := current():
        hint = Hint(name, value, f"For IPUs only. At {user_source()}.")
        if hint not in compilation.hints:
            compilation.hints.append(hint)


def require_tensor(value: object, demand: str) -> None:
    if not isinstance(value, Tensor):
        raise create_error(f"{demand}. {type(value)} is not supported.")
