"""How a report watches an executable. Watching changes no result."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from tremula.backends.module import Kernel
from tremula.transforms.schedule import Run

Watch = Callable[[Run, int, Kernel, Sequence[Tensor]], Sequence[Tensor]]
"""Calls a routine's kernel. The number is the call's chunk or, for an update, its round."""


class Observer(Protocol):
    """It is passed the Executable each time, so that the two make no reference cycle."""

    def call(self, executable: Any) -> AbstractContextManager[Watch | None]:
        """Surrounds a call, which then runs routine by routine, from Python."""

    def compiled(self, executable: Any) -> None:
        """Follows an explicit ``compile()``."""
