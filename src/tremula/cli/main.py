"""The entry point of ``tremula``. It imports only the sub-command that it runs."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

import tremula
from tremula.errors import TremulaError

_COMMANDS = {
    "run": "start an IPU program that uses Horovod or loads Poplar libraries",
    "check": "list the SDK names in a program's source that have no effect or do not work here",
    "devices": "list the virtual IPUs, their real devices, and who holds them",
    "cache": "show or clear the cache of compiled code",
    "doctor": "check PyTorch, the compiler, threads, GPUs and folders",
}


def main(words: Sequence[str] | None = None) -> int:
    """0 for success, 1 if the command found a problem, and 2 if it could not do its job."""
    words = sys.argv[1:] if words is None else words
    parser = argparse.ArgumentParser(
        prog="tremula", description="Run programs for the Poplar SDK on CPUs and CUDA GPUs."
    )
    parser.add_argument("--version", action="version", version=f"tremula {tremula.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    if not words or words[0] not in _COMMANDS:
        parser.parse_args(words)
        parser.print_help(sys.stderr)
        return 2
    name = words[0]
    try:
        status = importlib.import_module(f"tremula.cli.{name}").main(
            commands.choices[name], words[1:]
        )
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (TremulaError, OSError) as error:
        print(f"tremula {name}: {error}", file=sys.stderr)
        return 2
    return status
