"""poprun's options: their spelling, their types, and the files that store them."""

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tremula import files
from tremula.poprun.job import Job, LaunchError
from tremula.sdk import poprun_flags

_ON, _OFF = ("yes", "true", "on", "1"), ("no", "false", "off", "0")
_MOST_HOSTS = 10_000
_NOT_STORED = ("--import-config", "--export-config", "--overwrite-config", "--version-format")
_HOST_OPTIONS = {"--host", "--host-file"}


def _bounded(kind: str, low: float, high: float) -> Callable[[str], int]:
    def read(text: str) -> int:
        try:
            if low <= (value := int(text)) < high:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {kind}, not {text!r}")

    return read


_count = _bounded("a positive whole number", 1, math.inf)
_index = _bounded("an instance's number", 0, math.inf)


def _switch(text: str) -> bool:
    if text.lower() not in _ON + _OFF:
        raise argparse.ArgumentTypeError(f"expected yes or no, not {text!r}")
    return text.lower() in _ON


def _indices(text: str) -> list[int]:
    return [_index(part) for part in text.split(",")]


def _expand(pattern: str) -> list[str]:
    """``host[08-10,12]`` is host08, host09, host10 and host12."""
    if not (found := re.fullmatch(r"([^\[]*)\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\](.*)", pattern)):
        return [pattern]
    start, spans, ends = found[1], found[2].split(","), _expand(found[3])
    names: list[str] = []
    for first, _, last in (span.partition("-") for span in spans):
        if not 0 <= int(last or first) - int(first) < (_MOST_HOSTS - len(names)) / len(ends):
            raise argparse.ArgumentTypeError(
                f"expected rising ranges of at most {_MOST_HOSTS} hosts, not {pattern!r}"
            )
        numbers = range(int(first), int(last or first) + 1)
        names += (f"{start}{number:0{len(first)}}{end}" for number in numbers for end in ends)
    return names


def _hosts(text: str) -> list[str]:
    patterns = re.split(r",(?![^\[]*\])", text)  # Not at the commas inside brackets.
    names = [name for pattern in patterns for name in _expand(pattern.strip())]
    for name in names:
        if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w.-]*", name):
            raise argparse.ArgumentTypeError(
                f"expected [user@]host names with commas, not {name!r}"
            )
    return names


def _host_file(path: str) -> list[str]:
    if not (lines := _lines(path)):
        raise argparse.ArgumentTypeError(f"expected a host on each line, but {path} has none")
    return _hosts(",".join(lines))


_KINDS = {"text": str, "count": _count, "port": _bounded("a port", 1, 65536), "switch": _switch}


class _Parser(argparse.ArgumentParser):
    """Notes each option's type, to find where the command begins, and its text, to store it."""

    def __init__(self) -> None:
        self.types: dict[str, Any] = {}
        self._settings: list[tuple[str, str]] = []
        super().__init__(
            prog="poprun",
            usage="poprun [options] command [arguments]",
            description="Start the instances of a distributed program, on one host or several.",
            epilog="\n  ".join(["accepted without effect:", *poprun_flags.HINTS]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def add(self, *names: str, type: Any = str, **details: Any) -> None:
        self.types.update(dict.fromkeys(names, type))
        details.setdefault("metavar", {_switch: "yes|no", _count: "N", _indices: "I,J"}.get(type))

        def convert(text: str) -> Any:
            self._settings.append((names[-1], text))
            return type(text)

        self.add_argument(*names, type=convert, **details)

    def read(self, options: Sequence[str]) -> argparse.Namespace:
        return self.parse_args(options, argparse.Namespace(settings=self._settings))

    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"{message}. See poprun --help.")

    def split(self, words: Sequence[str]) -> tuple[list[str], list[str]]:
        """Our options, each as one word, and the command, whose options are not ours to read."""
        options, rest = [], list(words)
        while rest and rest[0].startswith("-"):
            word = rest.pop(0)
            if word == "--":
                break
            matches = [name for name in self.types if name.startswith(word) and word[:2] == "--"]
            shortened = len(matches) == 1 and word != "--version"
            name = word if word in self.types else matches[0] if shortened else None
            bare = not rest or rest[0].lower() not in _ON + _OFF
            if name and self.types[name] is _switch and bare:
                word += "=yes"
            elif name and rest:
                word += f"={rest.pop(0)}"
            options.append(word)
        return options, rest


def make_parser() -> _Parser:
    parser = _Parser()
    add = parser.add
    add("--num-instances", type=_count, help="processes in all (default: one for each host)")
    add("--num-replicas", type=_count, help="replicas in all (default: one for each instance)")
    add("--ipus-per-replica", type=_count, default=1, help="virtual IPUs for each (default: 1)")
    add("-H", "--host", type=_hosts, action="extend", metavar="A,B", help="such as one,pod[0-2]")
    add("--host-file", type=_host_file, metavar="FILE", help="has a host on each line")
    add("--host-subnet", metavar="NET", help="the subnet or interface on which hosts talk")
    add("--remote-shell", metavar="COMMAND", help="what reaches other hosts (default: ssh)")
    add("--remote-python", metavar="PATH", help="Python on other hosts")
    for name in ("--mpi-global-args", "--mpi-local-args"):
        add(name, dest="mpi", action="append", metavar="TEXT", help="such as '-x NAME=VALUE'")
    add("--instance-mpi-local-args", action="append", metavar="I:TEXT", help="-x for instance I")
    for stream in ("output", "stdout", "stderr"):
        add(
            f"--only-{stream}-from-instance",
            type=_indices,
            action="extend",
            help=f"hide the other instances' {stream}",
        )
    add("--tag-output", type=_switch, default=True, help="label each line (default: yes)")
    add("--numa-aware", type=_switch, default=True, help="pin instances to cores (default: yes)")
    add(
        "--process-placement",
        choices=("spreadnuma", "close", "spread", "disabled"),
        help="`disabled` is --numa-aware=no",
    )
    add("--compat", type=_switch, help="supply horovod.torch and skip Poplar libraries")
    add("--executable-cache-path", metavar="FOLDER", help="where compiled programs are kept")
    add("--autoreport-dir", metavar="FOLDER", help="holds a folder of reports for each instance")
    add("--offline-mode", type=_switch, help="do not check that the pool is large enough")
    add("--print-topology", type=_switch, help="list each host's instances and replicas")
    add(
        "--stop-timeout",
        type=_bounded("whole seconds, from 1 to a day", 1, 86401),
        default=Job.stop_timeout,
        metavar="SECONDS",
        help="how long instances may take to stop before they are killed (default: 3)",
    )
    add("--import-config", metavar="FILE", help="options, which the command line overrides")
    add("--export-config", metavar="FILE", help="where to store these options")
    add("--overwrite-config", type=_switch, help="let --export-config replace a file")
    add("--version-format", choices=("text", "json", "full-text", "full-json"), help="of --version")
    for name, kind in poprun_flags.HINTS.items():
        add(name, type=_KINDS[kind], help=argparse.SUPPRESS)
    for name in poprun_flags.IMPOSSIBLE:
        add(name, type=_switch, help=argparse.SUPPRESS)
    parser.add_argument("-v", "--verbose", action="count", help="the same as --print-topology")
    parser.add_argument("--vv", dest="verbose", action="count", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="show the version, and exit")
    return parser


def _lines(path: str) -> list[str]:
    """Those that are neither empty nor comments."""
    try:
        lines = map(str.strip, Path(path).read_text().splitlines())
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"Cannot read {path} ({error}). Name a text file that exists.") from error
    return [line for line in lines if line and not line.startswith("#")]


def _stored(settings: list[tuple[str, str]], path: str) -> list[str]:
    """The options in a file that ``settings`` do not override."""
    overridden = {name for name, _ in settings}
    overridden |= _HOST_OPTIONS if overridden & _HOST_OPTIONS else set()
    known, kept = make_parser().types, []
    for line in _lines(path):
        name, equals, text = map(str.strip, line.partition("="))
        if not equals or f"--{name}" not in known or f"--{name}" in _NOT_STORED:
            raise LaunchError(f"{path} must have lines such as num-instances=2, not {line!r}.")
        if f"--{name}" not in overridden:
            kept.append(f"--{name}={text}")
    return kept


def store(given: argparse.Namespace) -> None:
    """Write the options to the file that ``--export-config`` names."""
    path = given.export_config
    if os.path.lexists(path) and not given.overwrite_config:
        raise LaunchError(f"{path} exists. Name another file, or add --overwrite-config.")
    lines = [
        f"{name[2:]}={' '.join(text.splitlines())}\n"
        for name, text in given.settings
        if name not in _NOT_STORED
    ]
    with files.replacing(path) as stream:
        stream.write("".join(lines).encode())


def read(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options, with those of an imported file, and the command."""
    options, command = make_parser().split(words)
    given = make_parser().read(options)
    if given.import_config:
        given = make_parser().read([*_stored(given.settings, given.import_config), *options])
    if given.host and given.host_file:
        raise LaunchError("--host and --host-file exclude each other. Give one of them.")
    return given, command
