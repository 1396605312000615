"""Compiles in other processes, so that training can go on, and so that it can be stopped.

Each worker leads a process group, which holds the compilers that it starts. Ctrl-C at a terminal
does not reach that group: whoever waits for a ``Batch`` stops it.
"""

import contextlib
import itertools
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from tremula.backends.inductor import Compilation
from tremula.cache import Cache, size_limit
from tremula.toolchain import warn_once

_FOLDERS = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR")
_numbers = itertools.count()


def _environment() -> dict[str, str]:
    """Inductor does not quote paths for the compiler, so its folders must need no quotes."""
    variables = {**os.environ, "TMPDIR": tempfile.gettempdir()}
    variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    variables = {k: v for k, v in variables.items() if k not in _FOLDERS or shlex.quote(v) == v}
    return {"TMPDIR": "/tmp", **variables}


def _end(process: "subprocess.Popen[str]", folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # A forked child leaves its parent's workers alone.
        return
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
    with contextlib.suppress(OSError), process:
        pass  # Closes the pipe, and waits.
    shutil.rmtree(folder, ignore_errors=True)


class _Worker:
    def __init__(self) -> None:
        environment, self.owner, self.requests = _environment(), os.getpid(), 0
        self._folder = Path(tempfile.mkdtemp(prefix="tremula-", dir=environment["TMPDIR"]))
        arguments = ["-P", "-m", "tremula.backends.worker", str(self._folder), str(self.owner)]
        with open(self._folder / "log", "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                text=True,
                process_group=0,
            )
        self.end = weakref.finalize(self, _end, self.process, self._folder, self.owner)

    def send(self, compilations: Sequence[Compilation]) -> None:
        self.compilations, self.requests = compilations, self.requests + 1
        self._request = self._folder / f"request-{next(_numbers)}"
        settings = {k: v for k, v in os.environ.items() if k.startswith("TREMULA_")}
        self._request.write_bytes(pickle.dumps((settings, compilations)))
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            print(self._request.name, file=self.process.stdin, flush=True)

    def outcomes(self) -> list[tuple[str | None, list[str]]]:
        """Those so far."""
        files = (self._request.with_suffix(f".{n}") for n in range(len(self.compilations)))
        return [pickle.loads(file.read_bytes()) for file in itertools.takewhile(Path.exists, files)]

    def last_words(self) -> str:
        lines = (self._folder / "log").read_text(errors="replace").strip().splitlines() or [""]
        return f"its process ended with status {self.process.returncode}. {lines[-1][:300]}".strip()


_idle: list[tuple[str | None, _Worker]] = []
"""Workers that wait for more, each with its compiler. They leave by themselves."""
os.register_at_fork(after_in_child=_idle.clear)


def _take_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while True:
            compiler, worker = _idle.pop()
            if compiler == os.environ.get("CXX") and worker.process.poll() is None:
                return worker
    return _Worker()


def _stop(workers: list[_Worker], caches: set[Cache]) -> None:
    for worker in workers:
        worker.end()
    for cache in caches if workers else ():
        with contextlib.suppress(OSError):
            cache.trim(size_limit())  # Removes their drafts.


class Batch:
    """Compilations under way. Dropping it stops them, as ``stop()`` does."""

    def __init__(self, compilations: Sequence[Compilation], workers: int, niceness: int) -> None:
        self.size, self._niceness = len(compilations), niceness
        self.failures: dict[str, str] = {}
        """By key, why a compilation failed."""
        self._workers: list[_Worker] = []
        caches = {compilation.cache for compilation in compilations}
        self.stop = weakref.finalize(self, _stop, self._workers, caches)
        ordered = sorted(compilations, key=lambda compilation: -len(compilation.graph.calls))
        for first in range(min(workers, self.size)):
            self._start(_take_worker(), ordered[first::workers])

    def remaining(self) -> int:
        count = 0
        for worker in list(self._workers):
            ended = worker.owner != os.getpid() or worker.process.poll() is not None
            outcomes = worker.outcomes()
            left = worker.compilations[len(outcomes) :]
            if left and not ended:
                count += len(left)
                continue
            self._workers.remove(worker)
            for compilation, (failure, notes) in zip(worker.compilations, outcomes, strict=False):
                self.failures |= {compilation.key: failure} if failure else {}
                for note in notes:
                    warn_once(note, "")
            if left and (worker.requests > 1 or worker.owner != os.getpid()):
                self._start(_Worker(), left)  # It had given up waiting, or this process is a fork.
                count += len(left)
            elif left:
                self.failures |= {compilation.key: worker.last_words() for compilation in left}
            elif not self._niceness:  # A priority cannot be raised again.
                _idle.append((os.environ.get("CXX"), worker))
        return count

    def _start(self, worker: _Worker, compilations: Sequence[Compilation]) -> None:
        self._workers.append(worker)
        if self._niceness:
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + self._niceness
            with contextlib.suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PGRP, worker.process.pid, niceness)
        worker.send(compilations)
