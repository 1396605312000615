"""``tremula run``: becomes the program, so that its signals and exit status are its own."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from tremula import compat
from tremula.errors import TremulaError


def main(parser: argparse.ArgumentParser, words: Sequence[str]) -> NoReturn:
    parser.usage = "%(prog)s (SCRIPT | -m MODULE) [arguments]"
    parser.epilog = (
        "SCRIPT is a Python program, or a shell script (.sh) that starts some. They find "
        "horovod.torch, and libraries that need Poplar are skipped with a notice."
    )
    if not words or words == ["-m"]:
        parser.error("name a program, as in: tremula run train.py")
    first = words[0]
    if first != "-m":
        if first.startswith("-"):
            parser.parse_args([first])  # Shows the help, or refuses the option.
        if not os.path.exists(first):
            raise TremulaError(
                f"There is no file {first!r}. Name the script itself, as in: tremula run train.py"
            )
    command = ["bash" if first.endswith(".sh") else sys.executable, *words]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, {**os.environ, **compat.variables(os.environ)})
