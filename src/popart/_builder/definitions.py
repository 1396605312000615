"""What each supported operator takes and gives: from ONNX's schema, or else from our tables."""

import inspect
from dataclasses import dataclass, field

from onnx import defs

from popart._builder.graphcore_opset import METHODS
from popart._builder.methods import MOST_OUTPUTS
from popart._builder.supported import OperatorIdentifier, getSupportedOperations
from popart._dialect.names import GRAPHCORE
from popart._dialect.table import OPERATORS
from popart._enums import DataType
from popart._tensor_info import ONNX_TYPES
from tremula.onnx import STANDARD
from tremula.onnx.internal import Row, type_name

_TYPES = {f"tensor({type_name(code).lower()})": kind for kind, code in ONNX_TYPES.items() if code}


@dataclass(frozen=True)
class _Output:
    name: str
    supportedTensors: list[DataType] = field(default_factory=list)
    """Empty where no schema lists the types."""


@dataclass(frozen=True)
class _Input(_Output):
    constant: bool | None = None
    """Whether it decides a shape. None where the operator's row does not declare that."""


@dataclass(frozen=True)
class _Attribute:
    supportedValuesRegex: str = ".*"
    """Values are checked when a session is made, and not by a pattern."""


@dataclass(frozen=True)
class OpDefinition:
    inputs: list[_Input] = field(default_factory=list)
    outputs: list[_Output] = field(default_factory=list)
    """Empty for an operator that has neither a schema nor a method of the Builder."""
    attributes: dict[str, _Attribute] = field(default_factory=dict)


def _types(formal: defs.OpSchema.FormalParameter) -> list[DataType]:
    return [kind for name, kind in _TYPES.items() if name in formal.types]


def _constant(row: Row | None, index: int) -> bool | None:
    return None if row is None or row.macro else row.concrete or index in row.static


def _standard(operator: OperatorIdentifier) -> OpDefinition:
    schema = defs.get_schema(operator.type, operator.version)
    row = STANDARD.find("", operator.type, operator.version)
    return OpDefinition(
        [_Input(x.name, _types(x), _constant(row, index)) for index, x in enumerate(schema.inputs)],
        [_Output(x.name, _types(x)) for x in schema.outputs],
        dict.fromkeys(schema.attributes, _Attribute()),
    )


def _own(operator: OperatorIdentifier) -> OpDefinition:
    row = OPERATORS.find(operator.domain, operator.type, operator.version)
    assert row is not None
    parameters = list(inspect.signature(row.function).parameters.values())[1 + row.macro :]
    names = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
    own = METHODS.values() if operator.domain == GRAPHCORE else ()
    methods = [method for method in own if method.op_type == operator.type]
    stored = (p.attribute or p.name for m in methods for p in m.parameters if p.kind.stored)
    outputs = max((1 if m.outputs == MOST_OUTPUTS else m.outputs for m in methods), default=0)
    return OpDefinition(
        [_Input(name, constant=_constant(row, index)) for index, name in enumerate(names)],
        [_Output(f"output{index}") for index in range(outputs)],
        dict.fromkeys([*stored, *(row.attributes or ())], _Attribute()),
    )


def getSupportedOperationsDefinition(
    includeInternal: bool = False,
) -> dict[OperatorIdentifier, OpDefinition]:
    """A definition for each of ``getSupportedOperations``. A variadic operand is listed once."""
    return {
        operator: (_standard if operator.domain == "ai.onnx" else _own)(operator)
        for operator in getSupportedOperations(includeInternal)
    }
