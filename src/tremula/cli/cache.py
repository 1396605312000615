"""``tremula cache``: shows or clears the cache of compiled code."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tremula import cache
from tremula.cli._table import columns
from tremula.errors import TremulaError


def main(parser: argparse.ArgumentParser, words: Sequence[str]) -> int:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument(
        "--folder", type=Path, help="another cache, such as one given to enableExecutableCaching"
    )
    given = parser.parse_intermixed_args(words)
    if given.folder and not given.folder.is_dir():
        raise TremulaError(f"There is no folder {str(given.folder)!r}.")
    folder = given.folder or _named_folder() or cache.default_folder()
    caches = [cache.Cache(folder), cache.Cache(cache.inside(folder))]

    def usage() -> cache.Usage:
        own, inner = (each.usage() for each in caches)
        return replace(own, entries=own.entries + inner.entries, size=own.size + inner.size)

    before = usage()
    if given.action == "show":
        rows = [
            ("folder", before.directory),
            ("entries", before.entries),
            ("size", _megabytes(before.size)),
            ("limit", f"{_megabytes(before.limit)} (TREMULA_CACHE_LIMIT_MB)"),
        ]
        print(columns(rows))
        return 0
    for each in caches:
        each.trim(0)
    after = usage()
    print(f"Freed {_megabytes(max(0, before.size - after.size))} in {after.directory}.")
    if after.size:
        print(
            f"{_megabytes(after.size)} stay: in use by a running program, or not yours to remove."
        )
    return int(after.size > 0)


def chosen_folder() -> Path:
    """Where a PopTorch program that starts in this environment keeps its compiled code."""
    return cache.inside(folder) if (folder := _named_folder()) else cache.default_folder()


def _named_folder() -> Path | None:
    folder = os.environ.get("POPTORCH_CACHE_DIR")
    return Path(folder).absolute() if folder else None


def _megabytes(size: int) -> str:
    return f"{size / 2**20:.1f} MB"
