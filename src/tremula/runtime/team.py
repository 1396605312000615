"""The ranks of one process, each in a thread of its own.

Tracing and compiling are not safe in threads, so ranks take turns, except where they say that
they only compute. A process with one rank has no team, and runs in the caller's thread.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tremula.runtime.interrupts import DeferredInterrupt

Result = TypeVar("Result")
_member: contextvars.ContextVar["tuple[Team, int] | None"] = contextvars.ContextVar(
    "member", default=None
)


class _Abandoned(Exception):
    """Another rank will never come to the meeting. It has its own error."""


@dataclass
class _Meeting:
    brought: dict[int, Any] = field(default_factory=dict)
    results: list[Any] | None = None


class Team:
    def __init__(self, size: int, process: int) -> None:
        self.size, self.process = size, process
        # The threads last, because each has its own pool of OpenMP threads and CUDA handles.
        self._threads = [ThreadPoolExecutor(1, f"tremula rank {index}") for index in range(size)]
        self._turn = threading.Condition(threading.RLock())
        self._meeting, self._complete = _Meeting(), True

    def run(self, job: Callable[[int], Result]) -> list[Result]:
        """``job(index)`` for every rank. Ctrl-C waits for them, so that they stay in step."""
        if self.size == 1:
            return [job(0)]
        self._meeting, self._complete = _Meeting(), True
        with DeferredInterrupt():
            futures = [
                thread.submit(contextvars.copy_context().run, self._work, job, index)
                for index, thread in enumerate(self._threads)
            ]
            try:
                wait(futures)
            finally:  # After a second Ctrl-C, the ranks stop at their next meeting.
                self._break_up()
                wait(futures)
        for error in (future.exception() for future in futures):
            if error is not None and not isinstance(error, _Abandoned):
                raise error
        return [future.result() for future in futures]

    def _work(self, job: Callable[[int], Result], index: int) -> Result:
        _member.set((self, index))
        with self._turn:
            try:
                return job(index)
            finally:
                self._break_up()

    def _break_up(self) -> None:
        with self._turn:
            self._complete = False
            self._turn.notify_all()

    def _meet(self, index: int, x: Any, settle: Callable[[list[Any]], list[Result]]) -> Result:
        with self._turn:
            meeting = self._meeting
            meeting.brought[index] = x
            if self._complete and len(meeting.brought) == self.size:
                meeting.results = settle([meeting.brought[i] for i in range(self.size)])
                self._meeting = _Meeting()
                self._turn.notify_all()
            self._turn.wait_for(lambda: meeting.results is not None or not self._complete)
        if meeting.results is None:
            raise _Abandoned
        return meeting.results[index]


def current() -> Team | None:
    member = _member.get()
    return member[0] if member else None


def meet(x: Any, settle: Callable[[list[Any]], list[Result]]) -> Result:
    """Every rank of the process brings a value. ``settle`` runs once, and has a result for each."""
    member = _member.get()
    return member[0]._meet(member[1], x, settle) if member else settle([x])[0]


@contextlib.contextmanager
def side_by_side() -> Iterator[None]:
    """Let the other ranks run meanwhile."""
    team = current()
    if team is not None:
        team._turn.release()
    try:
        yield
    finally:
        if team is not None:
            team._turn.acquire()
