"""The C++ compiler, and the warnings about it."""

import functools
import os
import shlex
import shutil
import subprocess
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


def compiler_version() -> str | None:
    """The command, and what it says of itself."""
    command = compiler()
    return None if command is None else _version(*command)


@functools.cache
def _version(*command: str) -> str:
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True).stdout
    except OSError:  # Compiling fails too, and says why.
        answer = b""
    return f"{shlex.join(command)}: {answer.decode(errors='replace')}"


def warn_once(cause: str, effect: str) -> None:
    """Once in a process for each cause."""
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"{cause} {effect}".strip(), stacklevel=3)
