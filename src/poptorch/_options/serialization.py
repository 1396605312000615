"""Options as JSON, under the SDK's names. Saved executables hold this, so only add to it."""

import enum
import numbers
import os
from collections.abc import Mapping
from typing import Any

from poptorch import enums
from poptorch._errors import create_error
from poptorch._options import strategies
from poptorch._options.strategies import Phase, Stage, _IExecutionStrategy, _IPhasedExecution
from poptorch.options import Options
from tremula.plan import Strategy

_GROUPS = ("Training", "Distributed", "TensorLocations", "Tremula")
_FLAGS = {
    "source_location_excludes": "_source_location_excludes",
    "relax_optimizer_checks": "_relax_optimizer_checks",
    "show_compilation_progress_bar": "_show_compilation_progress_bar",
    "module_namescope_enabled": "_module_namescope_enabled",
}


def encode(value: Any) -> Any:
    """JSON has no enumerations, and only text for keys, so those become tagged objects."""
    if isinstance(value, enum.Enum) and getattr(enums, type(value).__name__, None) is type(value):
        return {"enum": type(value).__name__, "member": value.name}
    if isinstance(value, Mapping):
        return {"pairs": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(encode, value))
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise create_error(f"The option value {value!r} cannot be saved. Use a number or a string.")


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(decode, value))
    if not isinstance(value, dict):
        return value
    if "enum" in value:
        return getattr(enums, value["enum"])[value["member"]]
    return {decode(key): decode(item) for key, item in value["pairs"]}


def _stage_record(stage: Stage) -> dict[str, Any]:
    return {"blocks": stage.blocks, "ipu": stage._ipu}


def _stage(record: Mapping[str, Any]) -> Stage:
    stage = Stage(*record["blocks"])
    return stage if record["ipu"] is None else stage.ipu(record["ipu"])


def _strategy_record(strategy: _IExecutionStrategy) -> dict[str, Any]:
    if isinstance(strategy, _IPhasedExecution):
        return {
            "kind": "SerialPhasedExecution" if strategy._serial else "ParallelPhasedExecution",
            "phases": [list(map(_stage_record, phase.stages)) for phase in strategy._phases],
            "liveness": strategy._tensors_liveness,
            "separate_backward_phase": strategy._separate_backward_phase,
        }
    stages = dict(strategy._listed.values())
    return {
        "kind": "ShardedExecution" if strategy._kind is Strategy.SHARDED else "PipelinedExecution",
        "stages": [_stage_record(stages.get(n, Stage())) for n in range(max([-1, *stages]) + 1)],
        "auto_stage": strategy._auto_stage,
    }


def _strategy(record: Mapping[str, Any]) -> _IExecutionStrategy:
    kind = getattr(strategies, record["kind"])
    if "stages" in record:
        return (
            kind(*map(_stage, record["stages"])) if record["stages"] else kind(record["auto_stage"])
        )
    strategy = kind(*(Phase(*map(_stage, stages)) for stages in record["phases"]))
    strategy._tensors_liveness = record["liveness"]
    return strategy.useSeparateBackwardPhase(record["separate_backward_phase"])


def to_json(options: Options) -> dict[str, Any]:
    parts = {
        "Options": options._values,
        **{name: getattr(options, name)._values for name in _GROUPS},
        "Popart": options.Popart.options,
        "strategy": _strategy_record(options._execution_strategy),
        "attach_timeout": options.Tremula._attach_timeout,
        **{name: getattr(options, attribute) for name, attribute in _FLAGS.items()},
    }
    return {name: encode(part) for name, part in parts.items()}


def from_json(record: Mapping[str, Any]) -> Options:
    """Options that are not frozen. Whatever the record lacks has its default."""
    parts, options = {name: decode(part) for name, part in record.items()}, Options()
    options._values.update(parts["Options"])
    for name in _GROUPS:
        getattr(options, name)._values.update(parts[name])
    options.Popart.options.update(parts["Popart"])
    options.Tremula.attachTimeout(parts["attach_timeout"])
    for name, attribute in _FLAGS.items():
        setattr(options, attribute, parts[name])
    return options.setExecutionStrategy(_strategy(parts["strategy"]))
