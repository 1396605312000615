"""Watches an executable's next calls, and keeps the report's files up to date."""

import contextlib
import itertools
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tremula.errors import PlanError
from tremula.files import replacing
from tremula.report import _engine_options
from tremula.report._page import page
from tremula.report._subject import Subject
from tremula.report._timing import Call, Stopwatch
from tremula.report._trace import trace
from tremula.runtime.executable import Executable

_automatic_folders: set[Path] = set()


def start(
    executable: Executable, subject: Subject, folder: str | os.PathLike[str], calls: int
) -> Path:
    """Write ``report.html`` and ``trace.json`` now, and again after each of the next calls.

    Returns the page's path. With several processes, each has its own subfolder.
    """
    if type(calls) is not int or calls < 0:
        raise PlanError(f"The number of calls to measure must be 0 or more, not {calls!r}.")
    place, plan = Path(folder).expanduser().absolute(), executable.plan
    if plan.processes > 1:
        place /= f"instance-{plan.process_index}"
    hints = [*subject.hints, *_engine_options.hints(subject.engine_options)]
    recorder = _Recorder(replace(subject, hints=hints), place, calls)
    try:
        recorder.write(executable)
    except OSError as error:
        raise PlanError(f"{recorder.describe(error)} Choose another folder.") from error
    executable.observer = recorder
    return place / "report.html"


def start_automatic(executable: Executable, subject: Subject) -> None:
    """Start a report if the engine options ask for one, in a folder named after the model."""
    if request := _engine_options.request(subject.engine_options):
        name = re.sub(r"[/\\\0]|^\.|^$", "_", subject.name)[:60]
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        folders = (request.folder.expanduser().absolute() / name for name in names)
        folder = next(folder for folder in folders if folder not in _automatic_folders)
        start(executable, subject, folder, request.calls)
        _automatic_folders.add(folder)


class _Recorder:
    def __init__(self, subject: Subject, folder: Path, wanted: int) -> None:
        self._subject, self._folder, self._wanted = subject, folder, wanted
        self._calls: list[Call] = []

    @contextlib.contextmanager
    def call(self, executable: Executable) -> Iterator[Stopwatch | None]:
        if not self._wanted:
            executable.observer = None
            yield None
            return
        compiling = executable.summary().compile_seconds
        stopwatch = Stopwatch(executable.transformed)
        yield stopwatch
        self._calls.append(stopwatch.stop(executable.summary().compile_seconds - compiling))
        if len(self._calls) == self._wanted:
            executable.observer = None
        self._refresh(executable)

    def compiled(self, executable: Executable) -> None:
        self._refresh(executable)

    def write(self, executable: Executable) -> None:
        files = {
            "trace.json": trace(self._subject.name, self._calls),
            "report.html": page(executable, self._subject, self._calls, self._wanted),
        }
        self._folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            with replacing(self._folder / name) as stream:
                stream.write(text.encode(errors="backslashreplace"))

    def describe(self, error: OSError) -> str:
        return f"The report cannot be written to {self._folder}: {error.strerror or error}."

    def _refresh(self, executable: Executable) -> None:
        try:
            self.write(executable)
        except OSError as error:  # The call's results matter more than its report.
            executable.observer = None
            warnings.warn(self.describe(error), stacklevel=1)
