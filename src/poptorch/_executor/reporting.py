"""What the report needs to know from PopTorch: the model's name, and its hints."""

from collections.abc import Sequence

from poptorch.options import Options
from tremula.report import Hint, Subject
from tremula.sdk.entry import Effect
from tremula.sdk.session_options import SESSION_OPTIONS

_METHODS = {
    "available_memory_proportion": "setAvailableMemoryProportion",
    "log_dir": "logDir",
    "max_repeat_logs": "maxRepeatLogs",
    "numIOTiles": "TensorLocations.numIOTiles",
    "patterns": "Popart.setPatterns",
    "separate_backward_phase": "useSeparateBackwardPhase",
    "sync_pattern": "syncPattern",
}
"""The hints that are not PopART's session options, by their keys in ``Options.toDict()``."""
_DEFAULTS = {
    "available_memory_proportion": {},
    "instrumentWithHardwareCycleCounter": False,
    "log_dir": ".",
    "max_repeat_logs": 4,
    "rearrangeAnchorsOnHost": False,
    "separate_backward_phase": False,
    "sync_pattern": 0,
}
"""The hints that have a value before the user gives one."""


def subject(options: Options, training: bool, in_model: Sequence[Hint]) -> Subject:
    given, hints = options.toDict(), []
    engine_options = given.pop("engineOptions", {})
    for key, value in given.items():
        row = SESSION_OPTIONS.get(key)
        if value == _DEFAULTS.get(key):
            continue
        if key in _METHODS:
            hints.append(Hint(_METHODS[key], value))
        elif row is not None and row.effect is Effect.HINT:
            hints.append(Hint(key, value, row.note))
        elif key.startswith("location_"):
            hints += [Hint(f"{key}.{name}", value[name]) for name in value if "IOTiles" in name]
    name = getattr(options, "model_name", "training" if training else "inference")
    return Subject(name, [*hints, *in_model], engine_options)
