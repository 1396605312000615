"""The host's end of an asynchronous accessor's process: see producer.py for the protocol."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NoReturn

import torch

from poptorch._data import producer
from poptorch._data.producer import NOT_STARTED, Kind, Message, Source
from poptorch._errors import create_error
from poptorch._logging import logger
from poptorch.enums import SharingStrategy

_START_METHODS = {SharingStrategy.Fork: "fork", SharingStrategy.ForkServer: "forkserver"}
_SECONDS_BETWEEN_CHECKS = 0.2
_SECONDS_TO_LEAVE = 3


def start_method() -> str | None:
    """IPU programs expect workers to fork on Linux, which Python's default does not from 3.14."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    is_default = chosen in (None, multiprocessing.get_all_start_methods()[0])
    return "fork" if sys.platform == "linux" and is_default else chosen


class Worker:
    """Starts the process and waits for its first item, so that a broken data set fails at once."""

    def __init__(
        self,
        source: Source,
        buffer_size: int,
        load_indefinitely: bool,
        early_preload: bool,
        strategy: SharingStrategy,
    ) -> None:
        self._pass, self._used, self._ended = NOT_STARTED, False, False
        self._data_buffers = producer.Slots(buffer_size)
        self._first: Message | None = None
        self._failure = "AsynchronousDataAccessor worker thread failed to start"
        settings = producer.Settings(
            load_indefinitely,
            early_preload,
            seed=int(torch.empty((), dtype=torch.int64).random_()),
            start_method=start_method(),
        )
        with tempfile.TemporaryDirectory(prefix="poptorch-data-") as folder:
            self._start(source, settings, strategy, Path(folder))
            try:
                self._first = self._receive()
            except BaseException:
                self.stop()
                raise
        if self._first.kind is Kind.END and not getattr(source.data, "_resuming", False):
            self._fail("The Dataset is empty, or smaller than one batch.")
        self._position, self._taken = self._first.position, -1
        self._failure = "An error occurred in the data fetcher"

    def _start(
        self, source: Source, settings: producer.Settings, strategy: SharingStrategy, folder: Path
    ) -> None:
        context: Any = multiprocessing.get_context(_START_METHODS.get(strategy, "spawn"))
        if strategy == SharingStrategy.ForkServer:
            # Otherwise each process spends seconds importing PyTorch.
            context.set_forkserver_preload(["__main__", producer.__name__])
        # Made here, the folder for the process's sockets is removed even if it is killed.
        multiprocessing.util.get_temp_dir()
        ForkingPickler.register(torch.Generator, _reduce_generator)
        self._pipe, other_end = context.Pipe()
        file = folder / "source.pickle" if strategy == SharingStrategy.FileSystem else None
        self._process = context.Process(
            target=producer.main,
            args=(file or source, settings, self._data_buffers, other_end),
            name="AsynchronousDataAccessor",
            daemon=False,  # A daemon cannot have workers of its own.
        )
        try:
            if file:
                with file.open("wb") as stream:
                    pickle.dump(source, stream, pickle.HIGHEST_PROTOCOL)
            self._process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise create_error(
                f"{self._failure}: the data set cannot be pickled ({error}). Define its classes "
                "and functions at the top of a module, or use SharingStrategy.Fork."
            ) from error
        finally:
            other_end.close()
        logger.debug("AsynchronousDataAccessor worker process: %d", self._process.pid)
        # Runs once: when called, when this object is collected, or before the exit joins children.
        self.stop = multiprocessing.util.Finalize(
            self, _stop, (self._process, self._pipe), exitpriority=20
        )

    def begin_pass(self) -> None:
        self._require_running()
        if self._used or self._pass == NOT_STARTED:
            self._pass, self._used, self._ended = self._pass + 1, False, False
            self._ask()

    def next_item(self) -> Any:
        self._require_running()
        if self._pass == NOT_STARTED:
            self.begin_pass()
        self._used = True
        while not self._ended:
            message, self._first = self._first or self._receive(), None
            if message.kind is Kind.ITEM:
                self._data_buffers.advance(full=False)
                self._ask()
            if message.pass_number == self._pass:
                self._taken += 1
                if message.position is not None:
                    self._position, self._taken = message.position, 0
                if message.kind is Kind.ITEM:
                    return message.content
                self._ended = True
        raise StopIteration

    def position(self) -> dict[str, Any]:
        """The DataLoader's ``state_dict()``, had it not read ahead."""
        assert self._position is not None
        position = pickle.loads(self._position)
        if position["start"] is not None:
            position.update(taken=position["taken"] + self._taken, now=None)
        return position

    def _ask(self) -> None:
        with contextlib.suppress(ConnectionError):  # The next _receive() reports a death.
            self._pipe.send(self._pass)

    def _receive(self) -> Message:
        # The process's own workers inherit the pipe, so its death need not close it.
        while not self._pipe.poll(_SECONDS_BETWEEN_CHECKS):
            if not self._process.is_alive():
                self._fail(self._describe_death())
        try:
            message = self._pipe.recv()
        except (EOFError, OSError) as error:
            _await_exit(self._process)
            alive = self._process.is_alive()
            self._fail(f"Cannot receive a batch: {error!r}." if alive else self._describe_death())
        except BaseException:
            self.stop()  # Part of a message may have been read, so the pipe is of no more use.
            raise
        if message.kind is Kind.ERROR:
            reason, trace = message.content
            logger.error("In the AsynchronousDataAccessor's process:\n%s", trace)
            self._fail(reason)
        return message

    def _describe_death(self) -> str:
        code = self._process.exitcode
        if code < 0:
            advice = " The machine may be out of memory." if code == -signal.SIGKILL else ""
            return f"Its process was ended by signal {-code} ({signal.strsignal(-code)}).{advice}"
        return (
            f"Its process exited with status {code}. A script that starts one must keep its "
            "top-level code under `if __name__ == '__main__':`, or use SharingStrategy.Fork."
        )

    def _require_running(self) -> None:
        if not self.stop.still_active():
            raise create_error("This AsynchronousDataAccessor has been terminated. Make a new one.")

    def _fail(self, reason: str) -> NoReturn:
        self.stop()
        raise create_error(f"{self._failure}: {reason}") from None


def _reduce_generator(generator: torch.Generator) -> tuple[Any, ...]:
    """By value. Its state is a temporary tensor, whose shared memory would be gone on arrival."""
    return pickle.loads, (pickle.dumps(generator),)


def _stop(process: BaseProcess, pipe: Connection) -> None:
    """Ask the process to leave, then kill whatever remains of its group."""
    assert process.pid is not None
    if process.is_alive():
        process.terminate()
        _await_exit(process)
    if process.is_alive():
        process.kill()
        process.join()
    if not _exists(process.pid):  # Otherwise the number has since gone to a stranger.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    pipe.close()


def _await_exit(process: BaseProcess) -> None:
    """In short waits: join() watches a pipe that the process's workers can hold open."""
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    while process.is_alive() and time.monotonic() < deadline:
        process.join(0.02)


def _exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
