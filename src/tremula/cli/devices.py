"""``tremula devices``: the pool of virtual IPUs."""

import argparse
import itertools
import os
import subprocess
import sys
from collections.abc import Sequence

from tremula.cli._table import columns
from tremula.runtime import pool

_COMMAND_WIDTH = 70


def main(parser: argparse.ArgumentParser, words: Sequence[str]) -> int:
    parser.parse_args(words)
    holders, real = pool.holders(), pool.real_devices()
    rows = [("IPUs", "run on", "held by")]
    for pid, run in itertools.groupby(range(pool.size()), holders.get):
        ipus = list(run)
        devices = ", ".join(str(real[ipu % len(real)]) for ipu in ipus[: len(real)])
        rows.append((_span(ipus), devices, "nobody" if pid is None else _describe(pid)))
    print(f"{pool.size()} virtual IPUs, {pool.size() - len(holders)} free\n\n{columns(rows)}\n")

    by_size = itertools.groupby(pool.groups(), lambda group: len(group.ipus))
    rows = [("device ids", "IPUs in each", "free")]
    for size, same in by_size:
        groups = list(same)
        free = sum(holders.keys().isdisjoint(group.ipus) for group in groups)
        rows.append((_span([group.id for group in groups]), str(size), str(free)))
    print(columns(rows))
    return 0


def _span(numbers: Sequence[int]) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])


def _describe(pid: int) -> str:
    command = " ".join(_command_of(pid).split())
    command = "".join(letter if letter.isprintable() else "?" for letter in command)
    if len(command) > _COMMAND_WIDTH:
        command = command[: _COMMAND_WIDTH - 3] + "..."
    return f"process {pid}: {command}" if command else f"process {pid}"


def _command_of(pid: int) -> str:
    """Empty if the process has just ended, or is in another container."""
    try:
        if sys.platform != "linux":
            query = ["ps", "-o", "command=", "-p", str(pid)]
            return subprocess.run(query, capture_output=True, text=True, errors="replace").stdout
        with open(f"/proc/{pid}/cmdline", errors="replace") as file:
            program, *arguments = file.read().split("\0")
        return " ".join([os.path.basename(program), *arguments])
    except OSError:
        return ""
