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

from tremula.errors import DeviceError
from tremula.runtime.interrupts import DeferredInterrupt

Result = TypeVar("Result")
_member: contextvars.ContextVar["tuple[Team, int] | None"] = contextvars.ContextVar(
    "member", default=None
)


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
        self._first_to_fail: int | None = None

    def run(self, job: Callable[[int], Result]) -> list[Result]:
        """``job(index)`` for every rank. Ctrl-C waits for them, so that they stay in step."""
        if self.size == 1:
            return [job(0)]
        self._meeting, self._complete, self._first_to_fail = _Meeting(), True, None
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
        if self._first_to_fail is not None:  # The others' errors follow from this one.
            futures[self._first_to_fail].result()
        return [future.result() for future in futures]

    def _work(self, job: Callable[[int], Result], index: int) -> Result:
        _member.set((self, index))
        with self._turn:
            try:
                return job(index)
            except BaseException:
                if self._first_to_fail is None:
                    self._first_to_fail = index
                raise
            finally:
                self._break_up()

    @contextlib.contextmanager
    def _released(self) -> Iterator[None]:
        meet(None, list)
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()
        meet(None, list)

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
            raise DeviceError("The replicas on another device have stopped.")
        return meeting.results[index]


def current() -> Team | None:
    member = _member.get()
    return member[0] if member else None


def index() -> int:
    """This rank's place in its process."""
    member = _member.get()
    return member[1] if member else 0


def meet(x: Any, settle: Callable[[list[Any]], list[Result]]) -> Result:
    """Every rank of the process brings a value. ``settle`` runs once, and has a result for each."""
    member = _member.get()
    return member[0]._meet(member[1], x, settle) if member else settle([x])[0]


def side_by_side() -> contextlib.AbstractContextManager[None]:
    """The ranks enter together, run at the same time, and leave together."""
    team = current()
    return team._released() if team else contextlib.nullcontext()
