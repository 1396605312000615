"""Merges the instances' output: whole lines, each with a label, and live progress bars."""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tremula.poprun.messages import write_all

_HOLD_SECONDS = 0.25
"""How long an unfinished line waits for its end, before it is shown as it is."""
_TAIL_BYTES = 1 << 15
_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_PIECES = re.compile(rb"\r\n|\n|\r|[^\r\n]+")


@dataclass(frozen=True)
class Display:
    labels: bool = True
    only: Mapping[str, frozenset[int]] = field(default_factory=dict)
    """For ``stdout`` and ``stderr``, the instances to show, if not all."""
    merge_stderr: bool = False
    log_folder: str | None = None


class Screen:
    """One destination, which knows whose line is unfinished."""

    def __init__(self) -> None:
        self._writer: object = None
        self._redrawing = False
        self._at_start = True

    def render(self, writer: object, label: bytes, data: bytes) -> bytes:
        parts = []
        if self._writer not in (None, writer):
            # Progress bars take turns on one line. Anything else gets a line of its own.
            if not (self._redrawing and data.startswith(b"\r") and data[1:2] != b"\n"):
                parts.append(b"\n")
                self._redrawing = False
            self._writer = None
        labelled = self._writer is not None and not self._at_start
        for piece in _PIECES.findall(data):
            if piece == b"\r":
                self._redrawing, labelled = True, False
            elif piece.endswith(b"\n"):
                if not labelled and not self._redrawing:
                    parts.append(label)
                self._redrawing, labelled = False, False
            elif not labelled:
                parts.append(label)
                labelled = True
            parts.append(piece)
        self._writer = None if data.endswith(b"\n") else writer
        self._at_start = not labelled
        return b"".join(parts)


class Console:
    def __init__(self, display: Display) -> None:
        self._display = display
        if display.log_folder is not None:
            os.makedirs(display.log_folder, exist_ok=True)
        self._screens = {1: Screen(), 2: Screen()}
        if os.path.sameopenfile(1, 2):
            self._screens[2] = self._screens[1]
        self._held: dict[tuple[int, str], tuple[bytes, float]] = {}
        self._tails: dict[int, bytes] = {}
        self.closed = False
        """The reader of our output has gone, as `head` does."""

    def write(self, instance: int, stream: str, data: bytes) -> None:
        if stream == "stderr":
            self._tails[instance] = (self.tail(instance) + data)[-_TAIL_BYTES:]
        self._log(instance, stream, data)
        if instance not in self._display.only.get(stream, (instance,)):
            return
        held, since = self._held.pop((instance, stream), (b"", time.monotonic()))
        lines, newline, rest = (held + data).rpartition(b"\n")
        if newline:
            self._show(instance, stream, lines + newline)
            since = time.monotonic()
        if rest:
            self._held[instance, stream] = (rest, since)

    def flush(self, everything: bool = False) -> None:
        """Show the unfinished lines that have waited long enough."""
        for key, (data, since) in list(self._held.items()):
            if everything or time.monotonic() - since >= _HOLD_SECONDS:
                del self._held[key]
                self._show(*key, data)

    def say(self, text: str) -> None:
        """poprun's own words."""
        data = text.encode(errors="backslashreplace") + b"\n"
        self._emit(2, self._screens[2].render(self, b"", data))

    def tail(self, instance: int) -> bytes:
        """The end of an instance's error output, whether it was shown or not."""
        return self._tails.get(instance, b"")

    def label(self, instance: int, stream: str) -> str:
        return f"[1,{instance}]<{stream}>:" if self._display.labels else ""

    def _show(self, instance: int, stream: str, data: bytes) -> None:
        descriptor = 1 if self._display.merge_stderr else _DESCRIPTORS[stream]
        label = self.label(instance, stream).encode()
        self._emit(descriptor, self._screens[descriptor].render((instance, stream), label, data))

    def _emit(self, descriptor: int, data: bytes) -> None:
        try:
            write_all(descriptor, data)
        except OSError:
            self.closed = True

    def _log(self, instance: int, stream: str, data: bytes) -> None:
        if self._display.log_folder is not None:
            path = Path(self._display.log_folder, "1", f"rank.{instance}", stream)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(data)
