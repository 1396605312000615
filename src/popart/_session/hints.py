"""The settings of a session that tune IPU hardware only, for its report."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from popart._options import SessionOptions
from popart._patterns import Patterns
from tremula.report import Hint, Subject
from tremula.sdk.entry import Effect
from tremula.sdk.popart_names import OPTIONS


def fields(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each option's name in the table, and its value."""
    for field in dataclasses.fields(settings):
        name, value = prefix + field.name, getattr(settings, field.name)
        if name not in OPTIONS and dataclasses.is_dataclass(value):
            yield from fields(value, name + ".")
        else:
            yield name, value


def subject(name: str, options: SessionOptions, patterns: Patterns) -> Subject:
    usual = dict(fields(SessionOptions(engineOptions=options.engineOptions)))
    hints = [
        Hint(key, value, OPTIONS[key].note)
        for key, value in fields(options)
        if OPTIONS[key].effect is Effect.HINT and value != usual[key]
    ]
    if patterns != Patterns():
        hints.append(Hint("patterns", patterns))
    return Subject(name, hints, options.engineOptions)
