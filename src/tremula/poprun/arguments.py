"""From poprun's command line to a job."""

import argparse
import json
import os
import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import tremula
from tremula.poprun import hosts, mpi_arguments, parser
from tremula.poprun.console import Display
from tremula.poprun.job import LOCALHOST, Job, LaunchError
from tremula.sdk import poprun_flags

_ENGINE_OPTIONS = "POPLAR_ENGINE_OPTIONS"
# What other hosts take over without -x.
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


def parse(words: Sequence[str]) -> Request | None:
    """None if the options ask for no job, but only for the version or to be stored."""
    given, command = parser.read(words)
    if given.version or given.version_format:
        print(_version(given.version_format or "text"))
        return None
    if not command and not given.export_config:
        raise LaunchError("Name a command to run, as in: poprun --num-instances 2 python3 train.py")

    def value_of(name: str) -> Any:
        return getattr(given, name[2:].replace("-", "_"))

    for name, way_round in poprun_flags.IMPOSSIBLE.items():
        if value_of(name):
            raise LaunchError(f"{name} is not supported. {way_round}")
    mpi = mpi_arguments.parse(given.mpi or [])
    job = _make_job(given, command, mpi)
    shell = given.remote_shell or os.environ.get("TREMULA_REMOTE_SHELL", "")
    shell_words = mpi_arguments.split(shell) or mpi.shell or hosts.SSH
    request = Request(
        job,
        hosts.Remote([*shell_words, *mpi.shell_arguments], given.remote_python or sys.executable),
        Display(given.tag_output, _shown(given, job), mpi.merge_stderr, mpi.log_folder),
        [name for name in poprun_flags.HINTS if value_of(name) is not None] + mpi.hints,
        bool(given.verbose) if given.print_topology is None else given.print_topology,
    )
    if given.export_config:
        parser.store(given)
    return request if command else None


def _version(form: str) -> str:
    versions = {"poprun": tremula.__version__}
    if form.startswith("full"):
        versions |= {"popdist": tremula.__version__, "python": platform.python_version()}
        versions |= {name: metadata.version(name) for name in ("torch", "numpy")}
    lines = (f"{name} {version}" for name, version in versions.items())
    return json.dumps(versions) if form.endswith("json") else "\n".join(lines)


def _make_job(given: argparse.Namespace, command: list[str], mpi: mpi_arguments.MpiSettings) -> Job:
    names = given.host or given.host_file or [LOCALHOST]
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
