"""Finds and ends every process below this one, even those that left its session."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02
_KILL_SECONDS = 5.0


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """Orphans become this process's children, not init's, so they can still be found."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def signal_when_parent_dies(number: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, number)


def reap() -> Iterator[tuple[int, int]]:
    """The id and status (negative: a signal) of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def end_all(number: int, deadline: float, signalled_groups: Collection[int] = ()) -> None:
    """Send a signal to those that have not had it, and kill what is left at ``deadline``."""
    _send(number, [pid for pid, group in _find().items() if group not in signalled_groups])
    give_up = max(deadline, time.monotonic()) + _KILL_SECONDS
    while (left := _find()) and time.monotonic() < give_up:
        if time.monotonic() >= deadline:
            _send(signal.SIGKILL, left)
        time.sleep(_POLL_SECONDS)
        list(reap())


def _send(number: int, pids: Collection[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _find() -> dict[int, int]:
    """Each descendant's process group, by its id."""
    children: dict[int, list[tuple[int, int]]] = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            _, parent, group, *_ = (entry / "stat").read_bytes().rpartition(b")")[2].split()
            children.setdefault(int(parent), []).append((int(entry.name), int(group)))
    found: dict[int, int] = {}
    parents = [os.getpid()]
    while parents:
        for pid, group_id in children.pop(parents.pop(), []):
            found[pid] = group_id
            parents.append(pid)
    return found
