"""poprun's command line."""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import tremula
from tremula.poprun import hosts, mpi_arguments
from tremula.poprun.console import Display
from tremula.poprun.job import LOCALHOST, Job, LaunchError
from tremula.sdk import poprun_flags

_ON, _OFF = ("yes", "true", "on", "1"), ("no", "false", "off", "0")
# What other hosts take over without -x.
_ENGINE_OPTIONS = "POPLAR_ENGINE_OPTIONS"
_FORWARDED = re.compile(
    r"(TREMULA|POPTORCH|POPART|POPLAR|TORCH|TORCHINDUCTOR|NCCL|GLOO|OMP|MKL|PYTHON)_.*"
    r"|PATH|LD_LIBRARY_PATH|PYTHON(PATH|HASHSEED|UNBUFFERED|WARNINGS)|VIRTUAL_ENV"
)


@dataclass(frozen=True)
class Request:
    job: Job
    remote: hosts.Remote
    display: Display
    hints: list[str]
    """The options that were given and have no effect."""
    print_topology: bool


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


def _hosts(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w.-]*", name):
            raise argparse.ArgumentTypeError(
                f"expected [user@]host names with commas, not {name!r}"
            )
    return names


_KINDS = {"text": str, "count": _count, "port": _bounded("a port", 1, 65536), "switch": _switch}


class _Parser(argparse.ArgumentParser):
    """Notes each option's type, which is needed to find where the command begins."""

    def __init__(self) -> None:
        self.types: dict[str, Any] = {}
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
        self.add_argument(*names, type=type, **details)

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
            name = word if word in self.types else matches[0] if len(matches) == 1 else None
            bare = not rest or rest[0].lower() not in _ON + _OFF
            if name and self.types[name] is _switch and bare:
                word += "=yes"
            elif name and rest:
                word += f"={rest.pop(0)}"
            options.append(word)
        return options, rest


def _make_parser() -> _Parser:
    parser = _Parser()
    add = parser.add
    add("--num-instances", type=_count, help="processes in all (default: one for each host)")
    add("--num-replicas", type=_count, help="replicas in all (default: one for each instance)")
    add("--ipus-per-replica", type=_count, default=1, help="virtual IPUs for each (default: 1)")
    add("-H", "--host", type=_hosts, action="extend", metavar="A,B", help="hosts to run on")
    add("--host-subnet", metavar="NET", help="the subnet or interface on which hosts talk")
    add("--remote-shell", metavar="COMMAND", help="what reaches other hosts (default: ssh)")
    add("--remote-python", default=sys.executable, metavar="PATH", help="Python on other hosts")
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
    for name, kind in poprun_flags.HINTS.items():
        add(name, type=_KINDS[kind], help=argparse.SUPPRESS)
    for name in poprun_flags.IMPOSSIBLE:
        add(name, type=_switch, help=argparse.SUPPRESS)
    parser.add_argument("-v", "--verbose", action="count", help="the same as --print-topology")
    parser.add_argument("--vv", dest="verbose", action="count", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"poprun {tremula.__version__}")
    return parser


def parse(words: Sequence[str]) -> Request:
    parser = _make_parser()
    options, command = parser.split(words)
    given = parser.parse_args(options)
    if not command:
        parser.error("Name a command to run, as in: poprun --num-instances 2 python3 train.py")

    def value_of(name: str) -> Any:
        return getattr(given, name[2:].replace("-", "_"))

    for name, way_round in poprun_flags.IMPOSSIBLE.items():
        if value_of(name):
            raise LaunchError(f"{name} is not supported. {way_round}")
    mpi = mpi_arguments.parse(given.mpi or [])
    job = _make_job(given, command, mpi)
    shell = given.remote_shell or os.environ.get("TREMULA_REMOTE_SHELL", "")
    shell_words = mpi_arguments.split(shell) or mpi.shell or hosts.SSH
    return Request(
        job,
        hosts.Remote([*shell_words, *mpi.shell_arguments], given.remote_python),
        Display(given.tag_output, _shown(given, job), mpi.merge_stderr, mpi.log_folder),
        [name for name in poprun_flags.HINTS if value_of(name) is not None] + mpi.hints,
        bool(given.verbose) if given.print_topology is None else given.print_topology,
    )


def _make_job(given: argparse.Namespace, command: list[str], mpi: mpi_arguments.MpiSettings) -> Job:
    names = given.host or [LOCALHOST]
    if len({LOCALHOST if hosts.is_local(name) else name for name in names}) < len(names):
        raise LaunchError("--host names a host twice. Name each once, and set --num-instances.")
    instances = given.num_instances or len(names)
    replicas = given.num_replicas or instances
    if instances < len(names):
        raise LaunchError(f"{len(names)} hosts need --num-instances to be at least {len(names)}.")
    if replicas % instances:
        raise LaunchError(
            f"--num-replicas ({replicas}) must be a multiple of --num-instances ({instances})."
        )
    environment = {name: text for name, text in os.environ.items() if _FORWARDED.fullmatch(name)}
    environment.update(mpi.environment)
    if given.executable_cache_path:
        environment["TREMULA_CACHE_DIR"] = os.path.abspath(given.executable_cache_path)
    own = _instance_environment(given.instance_mpi_local_args or [], instances)
    if given.autoreport_dir:
        for instance in map(str, range(instances)):
            variables = own.setdefault(instance, {})
            folder = os.path.abspath(os.path.join(given.autoreport_dir, f"instance-{instance}"))
            variables[_ENGINE_OPTIONS] = _reporting_to(folder, environment | variables)
    return Job(
        command,
        instances,
        replicas,
        given.ipus_per_replica,
        names,
        subnet=given.host_subnet or mpi.subnet,
        environment=environment,
        instance_environment=own,
        pin_cores=given.numa_aware and given.process_placement != "disabled" and mpi.pin_cores,
        needs_ipus=not given.offline_mode,
        compat=bool(given.compat),
        stop_timeout=given.stop_timeout,
    )


def _reporting_to(folder: str, environment: dict[str, str]) -> str:
    """The engine options in ``environment``, with ``folder`` as the place for reports."""
    text = environment.get(_ENGINE_OPTIONS, "").strip() or "{}"
    try:
        return json.dumps({**json.loads(text), "autoReport.directory": folder})
    except (TypeError, ValueError):
        raise LaunchError(f"{_ENGINE_OPTIONS} must be a JSON object, not {text!r}.") from None


def _instance_environment(texts: list[str], instances: int) -> dict[str, dict[str, str]]:
    result: dict[str, dict[str, str]] = {}
    for text in texts:
        instance, _, options = text.partition(":")
        settings = mpi_arguments.parse([options])
        exports_only = settings == mpi_arguments.MpiSettings(settings.environment)
        if instance not in map(str, range(instances)) or not exports_only:
            raise LaunchError(
                f"--instance-mpi-local-args takes an instance from 0 to {instances - 1} and -x "
                f"options, as in '0:-x NAME=VALUE', not {text!r}."
            )
        result.setdefault(instance, {}).update(settings.environment)
    return result


def _shown(given: argparse.Namespace, job: Job) -> dict[str, frozenset[int]]:
    shown = {}
    for stream in ("stdout", "stderr"):
        if chosen := vars(given)[f"only_{stream}_from_instance"] or given.only_output_from_instance:
            if max(chosen) >= job.instances:
                raise LaunchError(
                    f"There is no instance {max(chosen)} to show output from. The instances are "
                    f"numbered from 0 to {job.instances - 1}."
                )
            shown[stream] = frozenset(chosen)
    return shown
