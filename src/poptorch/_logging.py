"""PopTorch's logger, and the SDK's names for its levels."""

import logging
import os
import sys
import time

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


class _Console(logging.Handler):
    """Writes to whatever ``sys.stderr`` is at the time, so that redirection works."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            clock = time.strftime("%H:%M:%S", time.localtime(record.created))
            level = record.levelname.lower()
            prefix = f"[{clock}.{int(record.msecs):03}] [{record.name}] [{level}]"
            print(prefix, self.format(record), file=sys.stderr, flush=True)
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


def setPopartLogLevel(level: str) -> None:
    """A hint: no PopART runs beneath PopTorch here."""
    if not isinstance(level, str) or level not in _LEVELS:
        raise ValueError(f"Level must be one of {', '.join(_LEVELS)}")


logger.addHandler(_Console())
setLogLevel(os.environ.get("POPTORCH_LOG_LEVEL") or "WARN")
