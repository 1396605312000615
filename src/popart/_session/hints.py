"""The settings of a session that tune IPU hardware only."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import onnx

from popart._dialect.names import EXCLUDE_PATTERNS
from popart._errors import popart_exception, poplar_exception
from popart._options import SessionOptions
from popart._patterns import NAMES, Patterns
from tremula.onnx import all_nodes, describe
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


def check_exclusions(graph: onnx.GraphProto) -> None:
    for node in all_nodes(graph.node):
        texts = (text for a in node.attribute if a.name == EXCLUDE_PATTERNS for text in a.strings)
        for name in {text.decode(errors="replace") for text in texts} - NAMES:
            raise popart_exception(f"Invalid pattern name '{name}' on {describe(node)}.")


def check_engine_options(options: SessionOptions) -> None:
    for name in options.engineOptions:
        if "." not in name:
            raise poplar_exception(
                "Poplar's engine options have a group and a name, as 'autoReport.all' has. "
                f"Unrecognised option '{name}'"
            )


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
