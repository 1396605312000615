"""Which operators a session can run."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx import defs

from popart._dialect.names import GRAPHCORE, TUTORIAL
from popart._dialect.table import OPERATORS
from tremula.onnx.internal import find_schema, has_body


@dataclass(frozen=True, order=True)
class OperatorIdentifier:
    domain: str
    type: str
    version: int


def _standard() -> Iterator[tuple[OperatorIdentifier, bool]]:
    for schema in defs.get_all_schemas_with_history():
        if not schema.domain:
            runs = OPERATORS.find("", schema.name, schema.since_version) or has_body(schema)
            yield OperatorIdentifier("ai.onnx", schema.name, schema.since_version), bool(runs)


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """Every version of every operator that runs.

    The internal ones are those that the Builder has no method for: ONNX Runtime's, and the
    tutorial's custom operator.
    """
    domains = (GRAPHCORE, "com.microsoft", TUTORIAL) if includeInternal else (GRAPHCORE,)
    own = [OperatorIdentifier(d, name, 1) for d in domains for name in OPERATORS.names(d)]
    return sorted(own + [operator for operator, runs in _standard() if runs])


def getUnsupportedOperations(opsetVersion: int) -> list[OperatorIdentifier]:
    """The operators of one ONNX opset that do not run."""
    return sorted(
        operator
        for operator, runs in _standard()
        if not runs
        and (schema := find_schema("", operator.type, opsetVersion))
        and schema.since_version == operator.version
    )
