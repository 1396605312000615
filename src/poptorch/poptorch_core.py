"""The names that programs take from the SDK's native module."""

import enum
from typing import NoReturn

from poptorch._errors import Error, RecoverableError, UnrecoverableError
from poptorch._executor.devices import hardware_version as ipuHardwareVersion
from poptorch._options.validation import validate as _validateOptions
from tremula.capture import is_capturing as isCompilingWithDispatcher
from tremula.errors import user_source

__all__ = [
    "Error",
    "RecoverableError",
    "TestErrorType",
    "UnrecoverableError",
    "_throwTestError",
    "_validateOptions",
    "ipuHardwareVersion",
    "isCompilingWithDispatcher",
]


class TestErrorType(enum.Enum):
    """The kinds of error that a handler may meet on IPUs. Values are ``Error.type``."""

    __test__ = False

    Poptorch = "poptorch_cpp_error"
    Popart = "popart_exception"
    PopartInternal = "popart_internal_exception"
    Poplibs = "poplibs_exception"
    PoplarUnrecoverable = "poplar_unrecoverable_runtime_error"
    PoplarUnknown = "poplar_unknown_runtime_error"
    PoplarRecoverableFullReset = "poplar_recoverable_runtime_error"
    PoplarLinkError = "poplar_link_error"


def _throwTestError(kind: TestErrorType) -> NoReturn:
    """Raise an error on purpose, to try out a handler, as the SDK's user guide does.

    It has the form of the SDK's: nested contexts follow the line in ``location``, and a link
    error's message ends with a sample of a linker's output.
    """
    message = f"This {kind.name} error was raised on purpose."
    if kind is TestErrorType.PoplarLinkError:
        message += " Output: Library -lfoo not found"
    contexts = ("  [0] throwTestError::bottomLevel", "  [1] throwTestError::topLevel")
    location = "\n".join([user_source() or "", *contexts])
    text = f"'{kind.value}': {message}\nError raised in: {location}"
    error = UnrecoverableError(text) if kind is TestErrorType.PoplarUnrecoverable else Error(text)
    if kind is TestErrorType.PoplarRecoverableFullReset:
        error = RecoverableError(text)
        error.recovery_action = "FULL_RESET"
    error.type, error.message, error.location = kind.value, message, location
    raise error
