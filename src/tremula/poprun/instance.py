"""``instance.py CPUS INPUT COMMAND...``: sets up what torchelastic cannot, and becomes COMMAND.

It runs as a script without site packages, so it imports the standard library only.
"""

import os
import signal
import sys


def main(cpus: str, standard_input: str, *command: str) -> None:
    if cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, cpus.split(",")))
    if standard_input != "keep":
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        advice = " Put `python3` in front of it." if command[0].endswith(".py") else ""
        print(f"poprun: cannot run {command[0]!r}: {error.strerror}.{advice}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    main(*sys.argv[1:])
