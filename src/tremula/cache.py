"""The on-disk cache of compiled code.

An entry is a folder, named by a hash of all that went into it. It appears by one rename, so
it is whole or absent, and it lists its files' hashes, so a damaged one is built again. Above
the size limit, the entries that were used longest ago go. The folder may be the user's own,
so nothing is removed unless its name is one that the cache makes.
"""

import contextlib
import hashlib
import json
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from tremula.errors import PlanError

if TYPE_CHECKING:  # The Plan imports PyTorch.
    from tremula.plan import Tuning

FORMAT = 1
_MANIFEST = "manifest.json"
_VERDICT = "verdict.json"
_OURS = re.compile(r"(?P<key>[0-9a-f]{40})(?P<draft>\.draft-\w+)?")
_DEFAULT_LIMIT_MB = 1024


def default_folder() -> Path:
    if chosen := os.environ.get("TREMULA_CACHE_DIR", "").strip():
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tremula"


def inside(folder: str | os.PathLike[str]) -> Path:
    """The cache in a folder that a PopTorch program names, which may hold other things too."""
    return Path(folder) / "tremula"


def folder_for(tuning: "Tuning") -> Path:
    return Path(tuning.cache_dir).expanduser().absolute() if tuning.cache_dir else default_folder()


def size_limit() -> int:
    text = os.environ.get("TREMULA_CACHE_LIMIT_MB", "").strip() or str(_DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise PlanError(
            f"TREMULA_CACHE_LIMIT_MB must be a whole number, not {text!r}. Correct or unset it."
        )
    return int(text) * 2**20


def digest(*parts: object) -> str:
    """A key for ``parts``, on this kind of machine and with these versions."""
    import torch  # Not at the top, so that ``tremula cache`` starts at once.

    features = sorted(torch.cpu.get_capabilities().items())
    machine = (FORMAT, torch.__version__, sys.version_info[:2], platform.machine(), features)
    return hashlib.sha256(repr((machine, parts)).encode()).hexdigest()[:40]


def _file_hashes(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.iterdir() if path.name != _MANIFEST)
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


@dataclass(frozen=True)
class Usage:
    directory: Path
    entries: int
    size: int
    limit: int
    """In bytes, like the size."""


@dataclass(frozen=True)
class _Entry:
    path: Path
    key: str
    size: int
    used: float
    """Zero for a draft."""


@dataclass(frozen=True)
class Cache:
    folder: Path

    def get(self, key: str) -> Path | None:
        entry = self.folder / key
        try:
            manifest = json.loads((entry / _MANIFEST).read_text())
            if manifest != {"format": FORMAT, "files": _file_hashes(entry)}:
                return None
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):  # A read-only cache is still of use.
            os.utime(entry)
        return entry

    def get_or_build(self, key: str, build: Callable[[Path], None]) -> Path:
        """The entry's folder. If several processes want it at once, one builds it."""
        if entry := self.get(key):
            return entry
        limit = size_limit()
        self.create()
        with self._lock(key):
            if entry := self.get(key):
                return entry
            draft = Path(tempfile.mkdtemp(prefix=f"{key}.draft-", dir=self.folder))
            try:
                build(draft)
                manifest = {"format": FORMAT, "files": _file_hashes(draft)}
                (draft / _MANIFEST).write_text(json.dumps(manifest))
                shutil.rmtree(self.folder / key, ignore_errors=True)
                entry = draft.rename(self.folder / key)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            self.trim(limit)  # Spares this entry, whose lock is held.
            return entry

    @contextlib.contextmanager
    def turn(self, key: str) -> Iterator[None]:
        """One process at a time, if the folder can be written. Sharing a turn costs only time."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self.create()
                lock = stack.enter_context(self._lock(f"{key}.turn"))
                stack.callback(Path(lock.lock_file).unlink, missing_ok=True)
            yield

    def create(self) -> None:
        """Private, like a parent that it makes: whoever may write there could swap the code."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)

    def remember(self, key: str, verdict: Any) -> None:
        """Keep a JSON value, unless another process was first. Losing it costs only time."""

        def write(folder: Path) -> None:
            (folder / _VERDICT).write_text(json.dumps(verdict))

        with contextlib.suppress(OSError, PlanError):
            self.get_or_build(key, write)

    def recall(self, key: str) -> Any:
        """What was remembered, or None."""
        with contextlib.suppress(OSError):  # Another process has just removed it.
            if entry := self.get(key):
                return json.loads((entry / _VERDICT).read_text())
        return None

    def usage(self) -> Usage:
        entries = self._entries()
        whole = sum(entry.used > 0 for entry in entries)
        return Usage(self.folder, whole, sum(entry.size for entry in entries), size_limit())

    def trim(self, limit: int) -> None:
        """Remove abandoned drafts and old entries, but none that a process is building."""
        entries = sorted(self._entries(), key=lambda entry: entry.used)
        size = sum(entry.size for entry in entries)
        for entry in entries:
            if entry.used and 0 < size <= limit:
                break
            with contextlib.suppress(Timeout), self._lock(entry.key, timeout=0) as lock:
                shutil.rmtree(entry.path, ignore_errors=True)
                Path(lock.lock_file).unlink(missing_ok=True)
                size -= entry.size

    def _lock(self, key: str, timeout: float = -1) -> FileLock:
        return FileLock(self.folder / f"{key}.lock", timeout, mode=0o600)

    def _entries(self) -> list[_Entry]:
        entries = []
        for path in self.folder.glob("*"):
            if name := _OURS.fullmatch(path.name):
                with contextlib.suppress(OSError):  # Another process has just removed it.
                    if name["draft"] or (path / _MANIFEST).exists():
                        size = sum(file.stat().st_size for file in path.iterdir())
                        used = 0.0 if name["draft"] else path.stat().st_mtime
                        entries.append(_Entry(path, name["key"], size, used))
        return entries


def usage() -> Usage:
    return Cache(default_folder()).usage()


def clear() -> None:
    Cache(default_folder()).trim(0)
