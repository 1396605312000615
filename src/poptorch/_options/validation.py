"""Check and log a dictionary of options, as the SDK does when a model compiles."""

import difflib
import numbers
from collections.abc import Mapping
from typing import Any

from poptorch._errors import create_error
from poptorch._logging import logger
from tremula.sdk.entry import Effect
from tremula.sdk.session_options import SESSION_OPTIONS

_POPTORCH_OPTIONS = {
    bool: """auto_round_num_ipus broadcast_buffers separate_backward_phase
        serial_phases_execution use_model""",
    int: """accumulation_and_replication_reduction_type connection_type device_iterations
        distributed_process_id execution_mode gradient_accumulation input_cgt input_group_size
        ipu_id ipu_version max_repeat_logs num_distributed_processes output_mode
        output_return_period patterns_level random_seed replication_factor sync_pattern
        tensors_liveness""",
    str: "log_dir model_name",
    dict: """anchored_tensors available_memory_proportion ipuof_configs location_accumulator
        location_activation location_optimizer location_weight patterns""",
}
_KINDS: dict[str, type] = {
    **{name: kind for kind, names in _POPTORCH_OPTIONS.items() for name in names.split()},
    **{name: row.kind for name, row in SESSION_OPTIONS.items()},
}
_COUNTS = ("device_iterations", "gradient_accumulation", "replication_factor")
_VALUE_TYPES: dict[type, tuple[str, Any]] = {
    bool: ("bool", bool),
    int: ("uint64", numbers.Integral),
    float: ("floating point", numbers.Real),
    str: ("string", str),
    list: ("set / vector", (list, tuple, set, frozenset)),
    dict: ("map", Mapping),
}
"""For each kind of option, the SDK's name for it and the values that belong to it."""


def validate(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        _check_type(name, value)
        _check_value(name, value)
        _log(name, value)


def _check_type(name: str, value: Any) -> None:
    kind = next((k for k, (_, types) in _VALUE_TYPES.items() if isinstance(value, types)), None)
    if kind is None:
        raise create_error(
            f"Unknown value type {type(value)} for option {name}. "
            "Pass a bool, a number, a string, a list or a dictionary."
        )
    expected = _KINDS.get(name)
    if expected is kind or (expected, kind) == (float, int):
        return
    if expected is not None:
        fix = f"It takes a value of type {expected.__name__}, not {value!r}."
    elif close := difflib.get_close_matches(str(name), SESSION_OPTIONS, 1):
        fix = f"Did you mean {close[0]}?"
    else:
        fix = "Remove it from the calls to _Popart.set()."
    raise create_error(f"Unknown {_VALUE_TYPES[kind][0]} option {name}. {fix}")


def check_counts(options: Mapping[str, Any]) -> None:
    for name in _COUNTS:
        if options.get(name, 1) < 1:
            raise create_error(f"{name} must be at least 1, not {options[name]}.")


def _check_value(name: str, value: Any) -> None:
    check_counts({name: value})
    if name == "available_memory_proportion":
        for ipu, share in value.items():
            if not (isinstance(share, numbers.Real) and 0 <= float(share) <= 1):
                raise create_error(
                    f"The available memory proportion of IPU{ipu} must be from 0 to 1, "
                    f"not {share!r}."
                )
    row = SESSION_OPTIONS.get(name)
    if row is None:
        return
    if row.choices is not None and not 0 <= value < row.choices:
        raise create_error(f"Value for {name} out of range: choose from 0 to {row.choices - 1}.")
    if row.effect is Effect.IMPOSSIBLE and value:
        raise create_error(f"The option {name} is not supported. {row.note}")


def _log(name: str, value: Any) -> None:
    if isinstance(value, Mapping):
        for key, item in value.items():
            logger.debug("poptorch.Options set %s[%s] to %s", name, key, item)
    elif _KINDS[name] is list:
        for item in value:
            logger.debug("poptorch.Options added %s to %s", item, name)
    elif isinstance(value, bool):
        logger.debug("poptorch.Options set %s to value %s", name, str(value).lower())
    else:
        logger.debug("poptorch.Options set %s to value %s", name, value)
