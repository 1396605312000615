"""The measured calls in the Trace Event Format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tremula import __version__
from tremula.report._timing import Call

FORMAT = 1
_CALLS, _REPLAYS = 1, 2
Event = dict[str, Any]


class _Process:
    """A group of tracks. Times are whole nanoseconds, so that slices that touch never overlap."""

    def __init__(self, number: int, name: str) -> None:
        self._number = number
        self._tracks: dict[str, int] = {}
        self.events = [{"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}]

    def add(self, track: str, name: str, start: float, seconds: float, **details: object) -> None:
        is_new = track not in self._tracks
        thread = self._tracks.setdefault(track, self._number * 1000 + len(self._tracks))
        place: Event = {"pid": self._number, "tid": thread}
        if is_new:
            self.events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": track}})
        first, last = round(start * 1e9), round((start + seconds) * 1e9)
        times = {"ts": first / 1000, "dur": max(last - first - 2, 0) / 1000}
        self.events.append({"ph": "X", "name": name, **place, **times, "args": details})


def _events(name: str, calls: Sequence[Call]) -> Iterator[Event]:
    process = _Process(_CALLS, name)
    for number, call in enumerate(calls, 1):
        origin = calls[0].start
        process.add("Calls", f"call {number}", call.start - origin, call.seconds)
        for part, row, start, seconds in call.spans:
            details = {"routine": part.name, "number": row, "device": part.device}
            process.add(part.role.track, part.role.work, start - origin, seconds, **details)
    yield from process.events
    process = _Process(_REPLAYS, "Operators, replayed one by one")
    for part, operators in calls[-1].operators.items() if calls else ():
        elapsed = 0.0
        for operator in operators:
            if operator.seconds is not None:
                process.add(
                    part.name, operator.name, elapsed, operator.seconds, operands=operator.operands
                )
                elapsed += operator.seconds
    yield from process.events


def trace(name: str, calls: Sequence[Call]) -> str:
    about = {"format": "tremula-trace", "version": FORMAT, "written_by": f"tremula {__version__}"}
    return json.dumps({"traceEvents": list(_events(name, calls)), "otherData": about})
