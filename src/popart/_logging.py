"""PopART's loggers. They are Python's, named ``popart`` and ``popart.MODULE``."""

import logging
import os
import sys

from popart._errors import popart_exception

__all__ = ["Logger", "getLogger"]

_TRACE = 5
_LEVELS = {
    "TRACE": _TRACE,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "ERROR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
    "OFF": logging.CRITICAL + 1,
}
_root = logging.getLogger("popart")


class _Console(logging.StreamHandler):
    """Writes to whatever ``sys.stderr`` is at the time, so that redirection works."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)

    def flush(self) -> None:
        sys.stderr.flush()


class Logger:
    def __init__(self, name: str) -> None:
        self._logger = _root if name == "all" else _root.getChild(name)

    def setLevel(self, level: str) -> None:
        """TRACE, DEBUG, INFO, WARN, ERR, CRITICAL or OFF."""
        if level not in _LEVELS:
            raise popart_exception(f"Unknown log level {level!r}. Use one of {', '.join(_LEVELS)}.")
        if self._logger is _root:
            for module in _root.manager.loggerDict.values():
                if isinstance(module, logging.Logger) and module.parent is _root:
                    module.setLevel(logging.NOTSET)
        self._logger.setLevel(_LEVELS[level])

    def trace(self, info: str) -> None:
        self._logger.log(_TRACE, info)

    def debug(self, info: str) -> None:
        self._logger.debug(info)

    def info(self, info: str) -> None:
        self._logger.info(info)

    def warn(self, info: str) -> None:
        self._logger.warning(info)

    def error(self, info: str) -> None:
        self._logger.error(info)

    def critical(self, info: str) -> None:
        self._logger.critical(info)


def getLogger(name: str = "all") -> Logger:
    """The logger of one module, such as ``session`` or ``builder``, or of all of them."""
    return Logger(name)


_console = _Console()
_console.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s: %(message)s"))
_root.addHandler(_console)
getLogger().setLevel(os.environ.get("POPART_LOG_LEVEL", "").upper() or "WARN")
log = getLogger("session")
