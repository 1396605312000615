"""The names that programs take from the SDK's native module."""

from poptorch._errors import Error, RecoverableError, UnrecoverableError
from poptorch._executor.devices import hardware_version as ipuHardwareVersion
from poptorch._options.validation import validate as _validateOptions
from tremula.capture import is_capturing as isCompilingWithDispatcher

__all__ = [
    "Error",
    "RecoverableError",
    "UnrecoverableError",
    "_validateOptions",
    "ipuHardwareVersion",
    "isCompilingWithDispatcher",
]
