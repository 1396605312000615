"""The C++ compiler, and the warnings about it."""

import os
import shlex
import shutil
import sys
import warnings

MISSING = "No C++ compiler was found: install g++, or name one in CXX."
_warned: set[str] = set()


def compiler() -> list[str] | None:
    """The command that Inductor compiles C++ with, or None if it is not installed."""
    command = shlex.split(
        os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    )
    return command if shutil.which(command[0]) else None


def warn_once(cause: str, effect: str) -> None:
    """Once in a process for each cause."""
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"{cause} {effect}", stacklevel=3)
