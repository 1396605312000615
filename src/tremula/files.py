"""Writes a file so that a crash or a full disk leaves the previous one."""

import contextlib
import fcntl
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[BinaryIO]:
    """A stream whose contents take the file's place in one step, unless the block raises.

    A new file gets ``mode``, less the umask. An old one keeps its permissions, and a symbolic
    link to it stays a link. A writer that is killed leaves a hidden draft, which the next
    writer of the same file removes.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file")
    prefix = f".{zlib.crc32(os.fsencode(target.name)):08x}"
    _remove_abandoned(target.parent, prefix)
    draft, stream = _new_draft(target.parent, prefix, mode)
    try:
        with stream:
            with contextlib.suppress(OSError):  # There is no old file, or the disk has no modes.
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _new_draft(folder: Path, prefix: str, mode: int) -> tuple[Path, BinaryIO]:
    """A draft is locked for as long as its writer lives."""
    while True:
        draft = folder / f"{prefix}-{secrets.token_hex(8)}.partial"
        stream = os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")
        with contextlib.suppress(OSError):  # Where there are no locks, no draft is removed.
            fcntl.flock(stream, fcntl.LOCK_EX)
        if draft.exists():  # Or another writer found it before it was locked.
            return draft, stream
        stream.close()


def _remove_abandoned(folder: Path, prefix: str) -> None:
    for draft in folder.glob(f"{prefix}-*.partial"):
        with contextlib.suppress(OSError), draft.open("r+b") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()
