"""``tremula check``: reads a program, and never runs or imports it."""

import argparse
import ast
import collections
import contextlib
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from tremula.cli.check import surroundings
from tremula.cli.check.names import FAILING, Kind
from tremula.cli.check.scan import Finding, scan
from tremula.errors import TremulaError

_SUFFIXES = (".py", ".ipynb")


def main(parser: argparse.ArgumentParser, words: Sequence[str]) -> int:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a file or a folder")
    parser.add_argument("--all", action="store_true", help="also list names that work differently")
    given = parser.parse_args(words)
    files = list(dict.fromkeys(file for path in given.paths for file in _sources(path)))
    if not files:
        raise TremulaError("There are no .py or .ipynb files there. Name a program or its folder.")
    counts: collections.Counter[Kind] = collections.Counter()
    unread, own_modules = 0, _own_modules(files)
    missing: set[str] = set()
    for file in files:
        try:
            findings = _read(file, own_modules)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            print(f"{file}: cannot be read: {error}", file=sys.stderr)
            unread += 1
            continue
        for place, finding in findings:
            if finding.kind is Kind.MISSING:  # One fix serves for all its uses.
                if finding.name in missing:
                    continue
                missing.add(finding.name)
            if given.all or finding.kind is not Kind.DIFFERS:
                counts[finding.kind] += 1
                print(f"{file}:{place}: {finding.kind.value}: {finding.name}. {finding.note}")
    found = ", ".join(f"{kind.value} ({counts[kind]})" for kind in Kind if counts[kind])
    print(f"{len(files) - unread} of {len(files)} files read: {found or 'nothing to report'}.")
    return 2 if unread else int(any(counts[kind] for kind in FAILING))


def _sources(path: Path) -> Iterator[Path]:
    """A folder's programs, without hidden folders and virtual environments."""
    if not os.path.lexists(path):
        raise TremulaError(f"There is no file or folder {str(path)!r}.")
    if not path.is_dir():
        yield path
    for folder, children, names in os.walk(path):
        children[:] = sorted(
            name
            for name in children
            if not name.startswith(".") and not Path(folder, name, "pyvenv.cfg").exists()
        )
        files = (Path(folder, name) for name in sorted(names) if name.endswith(_SUFFIXES))
        yield from (file for file in files if file.is_file())


def _own_modules(files: Sequence[Path]) -> set[str]:
    """What lies beside the files or above them, where a program may well set its path."""
    folders = {Path.cwd(), *(folder for file in files for folder in file.absolute().parents)}
    own: set[str] = set()
    for folder in folders:
        with contextlib.suppress(OSError):
            own.update(name.partition(".")[0] for name in os.listdir(folder))
    return own


def _read(file: Path, own_modules: set[str]) -> list[tuple[str, Finding]]:
    """The findings, each with its line, or its cell and line in a notebook."""
    source: bytes | str = file.read_bytes()
    places: list[str] = []
    if file.suffix == ".ipynb":
        places, source = _notebook(source)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Old escape sequences, for instance, are not our business.
        tree = ast.parse(source, file.name)
    found = sorted([*scan(tree), *surroundings.scan(tree, own_modules)], key=lambda each: each.line)
    return [(places[each.line - 1] if places else str(each.line), each) for each in found]


def _notebook(data: bytes | str) -> tuple[list[str], str]:
    """The code cells as one program, and where each of its lines came from."""
    try:
        cells = [
            (number, "".join(cell["source"]))
            for number, cell in enumerate(json.loads(data)["cells"], 1)
            if cell["cell_type"] == "code"
        ]
    except (KeyError, TypeError) as error:
        raise ValueError("it is not a notebook of format 4") from error
    places, lines = [], []
    for number, text in cells:
        if re.match(r"\s*%%(?!time|capture)", text):  # A cell in another language.
            continue
        for line_number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            places.append(f"cell {number}:{line_number}")
            lines.append(line)
    # IPython's `%magic` and `!shell` lines, with their continuations, which keep their numbers.
    magic = re.compile(r"^([ \t]*)(?:\w+ *= *)?(?:%+\w|!(?!=))(?:.*\\\n)*.*", re.MULTILINE)
    source = magic.sub(
        lambda found: found[1] + "pass" + "\n" * found[0].count("\n"), "\n".join(lines)
    )
    return places, source
