"""The on-disk cache of compiled code.

An entry is a folder, named by a hash of all that went into it. It appears by one rename, so
it is whole or absent, and it lists its files' hashes, so a damaged one is built again.
"""

import hashlib
import json
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock

from tremula._torch.inductor import cpu_features

FORMAT = 1
_MANIFEST = "manifest.json"


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tremula"


def digest(*parts: object) -> str:
    """A key for ``parts``, on this kind of machine and with these versions."""
    machine = (FORMAT, torch.__version__, sys.version_info[:2], platform.machine(), cpu_features())
    return hashlib.sha256(repr((machine, parts)).encode()).hexdigest()[:40]


def _file_hashes(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.iterdir() if path.name != _MANIFEST)
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


@dataclass(frozen=True)
class Cache:
    folder: Path

    def get(self, key: str) -> Path | None:
        entry = self.folder / key
        try:
            manifest = json.loads((entry / _MANIFEST).read_text())
            return entry if manifest == {"format": FORMAT, "files": _file_hashes(entry)} else None
        except (OSError, ValueError):
            return None

    def get_or_build(self, key: str, build: Callable[[Path], None]) -> Path:
        """The entry's folder. If several processes want it at once, one builds it."""
        if entry := self.get(key):
            return entry
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.folder / f"{key}.lock", mode=0o600):
            if entry := self.get(key):
                return entry
            draft = Path(tempfile.mkdtemp(prefix="draft-", dir=self.folder))
            try:
                build(draft)
                manifest = {"format": FORMAT, "files": _file_hashes(draft)}
                (draft / _MANIFEST).write_text(json.dumps(manifest))
                shutil.rmtree(self.folder / key, ignore_errors=True)
                return draft.rename(self.folder / key)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
