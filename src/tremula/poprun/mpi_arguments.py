"""Reads the mpirun options that the SDK's poprun passed on, and gives them their effect."""

import os
import shlex
from dataclasses import dataclass, field

from tremula.poprun.job import LaunchError
from tremula.sdk.poprun_flags import MPI_HINTS


@dataclass
class MpiSettings:
    environment: dict[str, str] = field(default_factory=dict)
    subnet: str | None = None
    shell: list[str] = field(default_factory=list)
    shell_arguments: list[str] = field(default_factory=list)
    log_folder: str | None = None
    merge_stderr: bool = False
    pin_cores: bool = True
    hints: list[str] = field(default_factory=list)


def split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise LaunchError(f"Cannot split {text!r} into words: {error}.") from error


def parse(texts: list[str]) -> MpiSettings:
    settings = MpiSettings()
    words = [word for text in texts for word in split(text)]

    def take(option: str) -> str:
        if not words:
            raise LaunchError(f"The MPI option {option} needs another value.")
        return words.pop(0)

    while words:
        word = words.pop(0)
        name = "--" + word.lstrip("-") if word.startswith("-") else word  # One dash will do.
        if name == "--x":
            _export(settings, take(word))
        elif name in ("--mca", "--gmca"):
            _set_parameter(settings, take(word), take(word))
        elif name == "--output-filename":
            settings.log_folder = take(word)
        elif name == "--merge-stderr-to-stdout":
            settings.merge_stderr = True
        elif name == "--bind-to":
            settings.pin_cores = take(word) != "none"
        elif name in MPI_HINTS:
            settings.hints.append(shlex.join([name, *(take(word) for _ in range(MPI_HINTS[name]))]))
        elif name != "--tag-output":  # Output is labelled anyway.
            raise LaunchError(f"The MPI option {word!r} has no meaning without MPI. Remove it.")
    return settings


def _export(settings: MpiSettings, assignment: str) -> None:
    name, equals, value = assignment.partition("=")
    if not name or name.startswith("-"):
        raise LaunchError(f"-x needs NAME or NAME=VALUE, not {assignment!r}.")
    if equals or name in os.environ:
        settings.environment[name] = value if equals else os.environ[name]


def _set_parameter(settings: MpiSettings, name: str, value: str) -> None:
    if name == "btl_tcp_if_include":
        settings.subnet = value
    elif name == "plm_rsh_agent":
        settings.shell = split(value)
    elif name == "plm_rsh_args":
        settings.shell_arguments = split(value)
    else:
        settings.hints.append(f"--mca {name}")
