"""Poplar's engine options. Those under ``autoReport`` work, and the rest are hints."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tremula.errors import PlanError
from tremula.report._subject import Hint

_VARIABLE = "POPLAR_ENGINE_OPTIONS"
_ALL = "autoReport.all"
_GRAPH = "autoReport.outputGraphProfile"
_EXECUTION = "autoReport.outputExecutionProfile"
_CALLS = "autoReport.executionProfileProgramRunCount"
_FOLDER = "autoReport.directory"
_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Request:
    folder: Path
    calls: int


def _with_environment(given: Mapping[str, object]) -> dict[str, object]:
    text = os.environ.get(_VARIABLE, "").strip() or "{}"
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise PlanError(
            f"{_VARIABLE} must be a JSON object, not {text!r}. In a shell, quote it like this: "
            f"""{_VARIABLE}='{{"{_ALL}": "true"}}'"""
        )
    return {**given, **options}


def _switch(options: Mapping[str, object], name: str, default: bool) -> bool:
    value = options.get(name, default)
    if (switch := _SWITCHES.get(str(value).lower())) is None:
        raise PlanError(f'The engine option {name} must be "true" or "false", not {value!r}.')
    return switch


def request(given: Mapping[str, object]) -> Request | None:
    """The report that the options ask for, if any."""
    options = _with_environment(given)
    everything = _switch(options, _ALL, False)
    graph, execution = (_switch(options, name, everything) for name in (_GRAPH, _EXECUTION))
    if not graph and not execution:
        return None
    calls, folder = options.get(_CALLS, 2), options.get(_FOLDER, ".")
    if not str(calls).isdecimal():
        raise PlanError(f"The engine option {_CALLS} must be a whole number, not {calls!r}.")
    if not isinstance(folder, str | os.PathLike):
        raise PlanError(f"The engine option {_FOLDER} must be a path, not {folder!r}.")
    return Request(Path(folder), int(str(calls)) if execution else 0)


def hints(given: Mapping[str, object]) -> list[Hint]:
    return [
        Hint(name, value, "An option of Poplar's engine.")
        for name, value in _with_environment(given).items()
        if name not in (_ALL, _GRAPH, _EXECUTION, _CALLS, _FOLDER)
    ]
