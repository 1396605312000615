"""The C++ compiler."""

import os
import shlex
import shutil
import sys


def compiler() -> list[str] | None:
    """The command that Inductor compiles C++ with, or None if it is not installed."""
    command = shlex.split(
        os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    )
    return command if shutil.which(command[0]) else None
