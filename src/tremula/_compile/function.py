"""The compiled function: inference, or a loss that can be back-propagated."""

import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from tremula._compile import gradients
from tremula._compile.batch import Batch, join
from tremula._compile.job import Job, Jobs
from tremula._compile.recordings import Entry, Recordings
from tremula._compile.settings import Settings
from tremula._compile.update import Update
from tremula._compile.watcher import Unready
from tremula.capture import is_assumption, is_capturing
from tremula.errors import CaptureError, InputError, describe_source


class EagerWarning(UserWarning):
    """A function from ``tremula.compile`` runs as plain PyTorch. Its results are still right."""

    __module__ = "tremula"


class Function:
    def __init__(self, settings: Settings) -> None:
        self.__wrapped__, self._settings = settings.function, settings
        self._recordings, self._jobs = Recordings(settings), Jobs(settings)
        self._trains: frozenset[int] | None = None
        self._lock = threading.RLock()
        self._warned: set[str | None] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        training = self._settings.gradients and torch.is_grad_enabled()
        if is_capturing():  # It is a part of another compiled function.
            with torch.set_grad_enabled(training):
                return self._settings.call(args, kwargs)
        batch = Batch(args, kwargs, ())
        count = batch.fitting(self._settings.accumulation)
        with self._lock:
            parts = self._parts(batch, count, count if training else None)
            return join([result for result, _ in parts], training)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles anew, for the copy of the model."""
        return type(self), (self._settings,)

    def _parts(self, batch: Batch, count: int, divisor: int | None) -> Iterator[tuple[Any, int]]:
        """Results, each with the number of micro-batches that it is for.

        With a ``divisor`` their losses have gradients, and are expected to be divided by it.
        """
        if count > 1 and batch.rows() % count == 0 and self._may_join(divisor):
            result = self._compiled(batch, count, divisor)
            if not isinstance(result, CaptureError):
                yield result, count
                return
        for part in batch.split(count):
            result = self._compiled(part, 1, divisor)
            yield (
                self._eager(part, result, divisor) if isinstance(result, CaptureError) else result,
                1,
            )

    def _may_join(self, divisor: int | None) -> bool:
        return True

    def _compiled(self, batch: Batch, count: int, divisor: int | None) -> Any:
        """The result, or else the reason why there is none."""
        found = self._recordings.find(batch, count, divisor, self._trains)
        if isinstance(found, CaptureError):
            return found
        entry, values = found
        if entry.recording.carries and count > 1:
            return CaptureError("Each micro-batch reads what the one before has stored.")
        if isinstance(job := self._job(entry, batch, count), CaptureError):
            return job
        try:
            outputs = job.run(entry.recording, batch.leaves.tensors)
        except InputError as error:
            if not is_assumption(entry.recording.program, error):
                raise
            return CaptureError(error.message, error.source)
        if divisor is not None:
            outputs = gradients.attach(entry.recording, outputs, divisor / count)
        return entry.recording.finish(outputs, values)

    def _job(
        self, entry: Entry, batch: Batch, count: int, steps: int = 1, update: Update | None = None
    ) -> Job | CaptureError:
        key = (count, steps, update is None)
        job, made_for = entry.jobs.get(key, (None, None))
        if job is None or made_for is not update:
            try:
                job = self._jobs.get(entry.recording, batch.leaves.tensors, count, steps, update)
            except Exception as error:  # Such as an operator without a rule. PyTorch may have one.
                return self._recordings.discard(entry, error)
            entry.jobs[key] = job, update
        return job

    def _eager(self, batch: Batch, reason: CaptureError, divisor: int | None) -> Any:
        expected = isinstance(reason, Unready)
        if self._settings.strict and not expected:
            raise reason
        with torch.set_grad_enabled(divisor is not None):
            result = self._settings.call(batch.args, batch.kwargs)
        # Only now, since the capture may have failed on an error of the user's.
        source = reason.source or self._settings.source
        if not expected and source not in self._warned:
            self._warned.add(source)
            text = f"tremula.compile runs this call eagerly, which is slower. {reason.message}"
            file, _, line = (source or "").rpartition(":")
            if line.isdigit():
                warnings.warn_explicit(text, EagerWarning, file, int(line))
            else:
                warnings.warn(text + describe_source(source), EagerWarning, stacklevel=1)
        return result
