"""PopTorch's logger, and the SDK's names for its levels."""

import contextlib
import logging
import os
import sys
import time
from typing import TextIO

__all__ = ["logger", "setLogLevel"]

logger = logging.getLogger("poptorch::python")

_LEVELS = {
    "TRACE": logging.DEBUG,
    "TRACE_ALL": logging.DEBUG,
    "DEBUG": logging.DEBUG,
    "DEBUG_IR": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "OFF": logging.CRITICAL + 1,
}
_NUMBERED = {0: "TRACE", 1: "DEBUG", 2: "INFO", 3: "WARN", 4: "ERR", 6: "OFF"}


def _destination() -> contextlib.AbstractContextManager[TextIO]:
    name = os.environ.get("POPTORCH_LOG_DEST") or "stderr"
    if name in ("stdout", "stderr"):
        return contextlib.nullcontext(getattr(sys, name))
    return open(name, "a", encoding="utf-8")


class _Console(logging.Handler):
    """Writes to ``POPTORCH_LOG_DEST``. Streams are looked up late, so redirection works."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            clock = time.strftime("%H:%M:%S", time.localtime(record.created))
            level = record.levelname.lower()
            prefix = f"[{clock}.{int(record.msecs):03}] [{record.name}] [{level}]"
            with _destination() as stream:
                print(prefix, self.format(record), file=stream, flush=True)
        except Exception:
            self.handleError(record)


def setLogLevel(level: str | int) -> None:
    """Choose how much is logged: TRACE, DEBUG, INFO, WARN, ERR or OFF."""
    if isinstance(level, int):
        if level not in _NUMBERED:
            raise ValueError(f"Invalid log level integer {level}. Choose from {_NUMBERED}.")
        level = _NUMBERED[level]
    if level not in _LEVELS:
        raise ValueError(
            f"Unknown log level: {level}. Valid values are DEBUG, ERR, INFO, OFF, TRACE and WARN"
        )
    logger.setLevel(_LEVELS[level])


def warn_once(said: set[str], message: str, *details: object) -> None:
    if message not in said:
        said.add(message)
        logger.warning(message, *details)


def setPopartLogLevel(level: str) -> None:
    """A hint: no PopART runs beneath PopTorch here."""
    if not isinstance(level, str) or level not in _LEVELS:
        raise ValueError(f"Level must be one of {', '.join(_LEVELS)}")


logger.addHandler(_Console())
setLogLevel(os.environ.get("POPTORCH_LOG_LEVEL") or "WARN")
