"""Each measurement has a process of its own, so that memory and caches are its alone."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

MB = 2**20
_STARTING = threading.Lock()


class Failure(Exception):
    """A measurement's process raised an error, or died."""


class Remote:
    """An object that lives in a new process, which has ``environment`` from its start."""

    def __init__(
        self, environment: Mapping[str, str], make: Callable[..., object], *arguments: object
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, make, arguments))
        with _STARTING, mock.patch.dict(os.environ, environment):
            self._process.start()
        other_end.close()

    def send(self, method: str, *arguments: object) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says what went wrong.
            self._pipe.send((method, arguments))

    def receive(self) -> Any:
        try:
            failure, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(10)
            raise Failure(f"The process ended with status {self._process.exitcode}.") from None
        if failure:
            raise Failure(failure)
        return result

    def ask(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join(10)
        self._process.kill()


def _serve(pipe: Connection, make: Callable[..., object], arguments: tuple[object, ...]) -> None:
    try:
        served = make(*arguments)
        while True:
            method, arguments = pipe.recv()
            pipe.send((None, getattr(served, method)(*arguments)))
    except (EOFError, ConnectionError):
        pass
    except Exception:
        pipe.send((traceback.format_exc(), None))


def cache_environment(folder: Path) -> dict[str, str]:
    """Points every library's compilation cache into ``folder``."""
    return {
        "TREMULA_CACHE_DIR": str(folder / "tremula"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "JAX_COMPILATION_CACHE_DIR": str(folder / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def resident() -> int:
    """The bytes that this process holds, once all that is free has gone back to the system."""
    gc.collect()
    if sys.platform != "linux":
        raise SystemExit("The benchmark reads memory use from /proc, so it needs Linux.")
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def reset_peak() -> int:
    """Start a new peak from what is resident now, and return that."""
    now = resident()
    Path("/proc/self/clear_refs").write_text("5")
    return now


def peak() -> int:
    return _status("VmHWM")
