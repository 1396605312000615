"""The SDK's exception types, and the translation of the engine's errors into them."""

import contextlib
from collections.abc import Iterator

from popart._enums import RecoveryAction
from tremula.errors import TremulaError

__all__ = [
    "OutOfMemoryException",
    "popart_exception",
    "popart_internal_exception",
    "popart_runtime_error",
    "poplar_application_runtime_error",
    "poplar_exception",
    "poplar_recoverable_runtime_error",
    "poplar_runtime_error",
    "poplar_system_runtime_error",
    "poplar_unknown_runtime_error",
    "poplar_unrecoverable_runtime_error",
    "poplibs_exception",
]


class popart_exception(Exception):
    """A model, an option or an input that PopART cannot accept."""


class popart_internal_exception(popart_exception):
    """Settings that contradict one another."""


class popart_runtime_error(popart_exception):
    """A session is used out of order, or is given data that does not suit it."""


class OutOfMemoryException(popart_exception):
    """A graph does not fit an IPU. Virtual IPUs have no limit of their own, so none is raised."""


class poplibs_exception(Exception):
    """An error of Poplar's libraries. Programs name it; nothing here raises it."""


class poplar_exception(Exception):
    """The base of Poplar's errors."""


class poplar_runtime_error(poplar_exception):
    """A failure while a program runs."""


class poplar_application_runtime_error(poplar_runtime_error):
    """The program stopped itself: a floating-point exception, for example."""


class poplar_system_runtime_error(poplar_runtime_error):
    """A hardware fault. Virtual IPUs have none."""


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    """A hardware fault that ``recoveryAction`` would clear."""

    recoveryAction = RecoveryAction.IPU_RESET


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error):
    """A permanent hardware fault."""


class poplar_unknown_runtime_error(poplar_system_runtime_error):
    """A hardware fault of no known kind."""


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Raise the engine's errors as ``popart_exception``. The original stays as the cause."""
    try:
        yield
    except TremulaError as error:
        raise popart_exception(str(error)) from error
