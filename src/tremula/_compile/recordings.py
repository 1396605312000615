"""Finds the recording that suits a call, makes it, or says why the call must run eagerly."""

import itertools
import traceback
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch

from tremula._compile.batch import Batch
from tremula._compile.recording import Attempt, Recording
from tremula._compile.settings import Settings
from tremula._compile.watcher import Unready
from tremula._torch.eager import any_autocast
from tremula.errors import CaptureError, user_source

_MOST, _MOST_ALIKE = 16, 6
"""How many recordings are kept: in all, and for arguments of the same shapes."""
_PATIENCE = 64
"""How many searches fail, at first, before an old recording makes way for a new one."""
_WORTH = 200
"""The calls after which a recording has paid for itself."""
_TRAITS = attrgetter("shape", "dtype", "requires_grad", "device", "layout", "__class__")


@dataclass(eq=False)
class Entry:
    key: Hashable
    recording: Recording
    last_call: int = 0
    calls: int = 0
    jobs: dict[Any, Any] = field(default_factory=dict)
    update: Any = None
    culprit: tuple[str, str | None] | None = None


class Recordings:
    def __init__(
        self, settings: Settings, schedules: Callable[[], Iterable[Any]] | None = None
    ) -> None:
        """``schedules`` lists places that are sure to change, so that only Symbols will do."""
        self._settings, self._schedules = settings, schedules
        self._entries: dict[Hashable, list[Entry]] = {}
        self._refusals: dict[Hashable, list[tuple[Callable[[], bool], CaptureError]]] = {}
        self._varying: set[Any] = set()
        self._calls = self._missed = 0
        self._patience = _PATIENCE

    def find(
        self, batch: Batch, count: int, divisor: int | None, trains: frozenset[int] | None
    ) -> tuple[Entry, list[Any]] | CaptureError:
        """For each of the ``count`` equal parts of a batch. Returns the call's values too."""
        tensors = batch.leaves.tensors
        shapes = list(map(_TRAITS, tensors))
        if count > 1:
            shapes = [((s[0] // count, *s[1:]) if s else s, *rest) for s, *rest in shapes]
        modes = torch.get_default_dtype(), any_autocast() and _autocast()
        kind = (batch.form, bool(batch.kwargs), divisor, trains, modes)
        key = (kind, *shapes)
        self._calls += 1
        for entry in self._entries.get(key, ()):
            values = batch.leaves.values.copy()
            if entry.recording.guards(values) and entry.recording.symbols.hold(values):
                entry.last_call, entry.calls = self._calls, entry.calls + 1
                return entry, values
        for holds, error in (*self._refusals.get(key, ()), *self._refusals.get(kind, ())):
            if holds():
                return error
        if crowded := self._make_room(key):
            return crowded
        for entry in self._entries.get(key, ()):
            self._varying.update(entry.recording.guards.changed_values())
        examples = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype, *_ in shapes]
        recording = self._record(batch, key, examples, divisor, trains)
        if isinstance(recording, CaptureError):
            return recording
        values = batch.leaves.values.copy()
        if not (recording.guards(values) and recording.symbols.hold(values)):
            error = CaptureError(
                "What the function reads never stays the same.", self._settings.source
            )
            return self._refuse(key, lambda: True, error)
        entry = Entry(key, recording, self._calls, 1)
        self._entries.setdefault(key, []).insert(0, entry)
        return entry, values

    def discard(self, entry: Entry, error: Exception) -> CaptureError:
        """The engine cannot run a recording."""
        self._remove(entry)
        return self._refuse(entry.key, entry.recording.guards.loosely(), error)

    def _record(
        self, batch: Batch, key: tuple[Any, ...], *request: Any
    ) -> Recording | CaptureError:
        self._varying.update(self._schedules() if self._schedules else ())
        varying: set[Any] | None = self._varying
        hooked: list[torch.nn.Module] = []
        while True:
            attempt = Attempt(self._settings, batch, varying, hooked)
            try:
                recording = attempt.run(*request)
                if self._schedules and recording.symbols.any_fixed:
                    raise CaptureError("The function needs the value of a number that changes.")
            except Exception as error:
                refused = isinstance(error, CaptureError)
                if (
                    varying is not None
                    and attempt.has_symbols()
                    and not (refused or self._schedules)
                ):
                    varying = None  # Some code may need a real number.
                    continue
                # Any other error may be the user's, and come from these shapes alone.
                return self._refuse(key[0] if refused else key, attempt.loose_guard(), error)
            if hooked or recording.loss is None or not (hooked := attempt.hooked_modules()):
                return recording

    def _refuse(self, key: Hashable, holds: Callable[[], bool], error: Exception) -> CaptureError:
        if isinstance(error, Unready):
            return error
        if self._settings.strict:
            raise error
        earlier, error = self._refusals.setdefault(key, []), as_refusal(error)
        earlier.append((holds if len(earlier) < _MOST_ALIKE else lambda: True, error))
        return error

    def _make_room(self, key: Hashable) -> CaptureError | None:
        """Ever-changing calls get ever fewer captures."""
        rivals = self._entries.get(key, [])
        if len(rivals) >= _MOST_ALIKE:
            what, source = rivals[0].culprit = (
                rivals[0].culprit or rivals[0].recording.guards.culprit()
            )
            reason = f"{what} keeps changing. Keep it in a tensor, and change that in place."
        else:
            rivals, source = [*itertools.chain(*self._entries.values())], self._settings.source
            reason = f"There have been over {_MOST} kinds of call. Pad the batches to fewer shapes."
            if len(rivals) < _MOST and len(self._refusals) < 4 * _MOST:
                return None
        self._missed += 1
        if self._missed <= self._patience:
            return CaptureError(reason, source)
        self._missed, self._patience = 0, 2 * self._patience
        self._refusals.clear()
        if len(rivals) >= _MOST_ALIKE:
            self._remove(oldest := min(rivals, key=lambda entry: entry.last_call))
            self._patience = _PATIENCE if oldest.calls >= _WORTH else self._patience
        return None

    def _remove(self, entry: Entry) -> None:
        self._entries[entry.key].remove(entry)
        if not self._entries[entry.key]:
            del self._entries[entry.key]


def _autocast() -> tuple[Any, ...]:
    return tuple(
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
    )


def as_refusal(error: Exception) -> CaptureError:
    """A new error, without the frames that hold the capture's memory."""
    if isinstance(error, CaptureError):
        return type(error)(error.message, error.source)
    source = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        if (user_source(frame) or "").startswith(file := frame.f_code.co_filename):
            source = f"{file}:{line}"
    first_line = str(error).strip().partition("\n")[0]
    return CaptureError(f"Capture failed ({type(error).__name__}: {first_line}).", source)
