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

from tremula.cli.check import captured, option_files, surroundings
from tremula.cli.check.aliases import Aliases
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
    program = _Program(files)
    counts: collections.Counter[Kind] = collections.Counter()
    for place, finding in program.findings():
        if given.all or finding.kind is not Kind.DIFFERS:
            counts[finding.kind] += 1
            print(f"{place}: {finding.kind.value}: {finding.name}. {finding.note}")
    found = ", ".join(f"{kind.value} ({counts[kind]})" for kind in Kind if counts[kind])
    total = len(program.files)
    print(f"{total - program.unread} of {total} files read: {found or 'nothing to report'}.")
    return 2 if program.unread else int(any(counts[kind] for kind in FAILING))


class _Program:
    """Files are read together, since one may supply the operators of another."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files, self.unread = list(files), 0
        self._own_modules = _own_modules(files)
        self._option_files: set[Path] = set()
        """Those that a program loads, whatever they look like."""
        self._supplied: set[str] = set()
        self._found: list[tuple[str, Finding]] = []
        for file in self.files:  # Reading a program adds the option files that it names.
            try:
                self._read(file)
            except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
                print(f"{file}: cannot be read: {error}", file=sys.stderr)
                self.unread += 1

    def findings(self) -> Iterator[tuple[str, Finding]]:
        """Each with its file and line, or cell and line in a notebook."""
        missing: set[str] = set()
        for place, finding in self._found:
            if {finding.name, finding.name.rpartition(".")[0]} & self._supplied:
                continue
            if finding.kind is Kind.MISSING:  # One fix serves for all its uses.
                if finding.name in missing:
                    continue
                missing.add(finding.name)
            yield place, finding

    def _read(self, file: Path) -> None:
        places: list[str] = []
        if file in self._option_files or (
            file.suffix not in _SUFFIXES and option_files.is_one(file)
        ):
            found = option_files.read(file)
        else:
            places, tree = _parse(file)
            found = self._scan(tree, file)
        for each in sorted(found, key=lambda each: each.line):
            self._found.append((f"{file}:{places[each.line - 1] if places else each.line}", each))

    def _scan(self, tree: ast.Module, file: Path) -> list[Finding]:
        for named in option_files.named_in(tree, file):
            same = next((other for other in self.files if other.resolve() == named.resolve()), None)
            self._option_files.add(same or named)
            self.files += [] if same else [named]
        found, registered = scan(tree)
        self._supplied |= registered | surroundings.supplied(tree)
        aliases = Aliases(tree)
        around = surroundings.scan(tree, aliases, self._own_modules)
        return [*found, *around, *captured.scan(tree, aliases)]


def _sources(path: Path) -> Iterator[Path]:
    """A folder's programs and option files, without hidden folders and virtual environments."""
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
        yield from filter(_is_source, (Path(folder, name) for name in sorted(names)))


def _is_source(file: Path) -> bool:
    if file.suffix not in _SUFFIXES + option_files.SUFFIXES or not file.is_file():
        return False
    return file.suffix in _SUFFIXES or option_files.is_one(file)


def _own_modules(files: Sequence[Path]) -> set[str]:
    """What lies beside the files or above them, where a program may well set its path."""
    folders = {Path.cwd(), *(folder for file in files for folder in file.absolute().parents)}
    own: set[str] = set()
    for folder in folders:
        with contextlib.suppress(OSError):
            own.update(name.partition(".")[0] for name in os.listdir(folder))
    return own


def _parse(file: Path) -> tuple[list[str], ast.Module]:
    """For a notebook, also where each line came from."""
    source: bytes | str = file.read_bytes()
    places: list[str] = []
    if file.suffix == ".ipynb":
        places, source = _notebook(source)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Old escape sequences, for instance, are not our business.
        return places, ast.parse(source, file.name)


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
