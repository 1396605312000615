"""Check nodes against ONNX's schemas, and read their attributes."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import onnx
from onnx import AttributeProto, defs, helper

from tremula.onnx._dialect import Dialect
from tremula.onnx._errors import ModelError, UnknownOperatorError
from tremula.onnx._structure import all_nodes, describe
from tremula.onnx._table import STANDARD, Only, Row

Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def domain_of(proto: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    opsets = {domain_of(entry): entry.version for entry in proto.opset_import}
    if not 1 <= opsets.get("", 1) <= defs.onnx_opset_version():
        raise ModelError(
            f"The model uses ONNX opset {opsets['']}, but the installed onnx package knows "
            f"1 to {defs.onnx_opset_version()}. Upgrade it, or export for an older opset."
        )
    return opsets


def function_key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return domain_of(node), node.op_type, node.overload


def functions_of(protos: Iterable[onnx.FunctionProto]) -> Functions:
    return {(domain_of(proto), proto.name, proto.overload): proto for proto in protos}


@functools.lru_cache(maxsize=1024)
def find_schema(domain: str, name: str, version: int) -> Any:
    try:
        return defs.get_schema(name, version, domain)
    except (defs.SchemaError, TypeError):
        return None


def has_body(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def schema_body(
    schema: Any, node: onnx.NodeProto, version: int, types: list[onnx.TypeProto]
) -> onnx.FunctionProto:
    """The operator's definition in terms of simpler ones."""

    def closest(versions: list[int]) -> int:
        return max((known for known in versions if known <= version), default=min(versions))

    if schema.has_context_dependent_function:
        data = schema.get_context_dependent_function_with_opset_version(
            closest(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [item.SerializeToString() for item in types],
        )
    else:
        data = schema.get_function_with_opset_version(closest(schema.function_opset_versions))
    if not data:
        raise ValueError("ONNX does not define it for these attributes and input types")
    return onnx.FunctionProto.FromString(data)


def check_operators(
    nodes: Iterable[onnx.NodeProto],
    opsets: Mapping[str, int],
    functions: Functions,
    dialect: Dialect,
) -> None:
    """Raises one error for all the unknown operators, in subgraphs and functions too."""
    unknown: dict[tuple[str, str], str] = {}
    pending, called = [(nodes, opsets)], set()
    while pending:
        nodes, opsets = pending.pop()
        for node in all_nodes(nodes):
            domain, key = domain_of(node), function_key(node)
            version = opsets.get(domain, 0)
            if key in functions:
                if key not in called:
                    called.add(key)
                    pending.append((functions[key].node, {**opsets, **opsets_of(functions[key])}))
            elif not dialect.operators.find(domain, node.op_type, version) and not has_body(
                find_schema(domain, node.op_type, version)
            ):
                name = f"{domain or 'ai.onnx'}.{node.op_type}"
                opset = f"opset {version}" if version else "its domain is not imported"
                unknown.setdefault((domain, node.op_type), f"{name!r} ({opset}): {describe(node)}")
    if unknown:
        listing = "".join(f"\n  {line}" for line in sorted(unknown.values()))
        raise UnknownOperatorError(
            f"The model uses operators that are not supported:{listing}\n"
            "Export it without them, or define each as a local function of the model.",
            operators=tuple(sorted(unknown, key=str)),
        )


def _python(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode(errors="replace") for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def default_attributes(schema: Any) -> list[AttributeProto]:
    specs = schema.attributes.values() if schema else ()
    return [spec.default_value for spec in specs if spec.default_value.name]


def read_attributes(node: onnx.NodeProto, schema: Any, strict: bool) -> dict[str, Any]:
    """With ``strict``, the node must be as its schema says; a dialect's rows may take more."""
    if strict and schema is not None:
        _check(node, schema)
    return {item.name: _python(item) for item in (*default_attributes(schema), *node.attribute)}


def attributes_of(node: onnx.NodeProto, version: int, row: Row | None) -> dict[str, Any]:
    """An operator's attributes and their defaults, from its schema or else from its row."""
    domain = domain_of(node)
    schema = find_schema(domain, node.op_type, version)
    standard = row is STANDARD.find(domain, node.op_type, version)
    given = read_attributes(node, schema, strict=standard)
    if schema is not None:
        return given
    if row is None or row.attributes is None:
        if standard:
            raise ValueError(f"opset {version} has no such operator")
        return given
    if standard:
        _check_arity(node, row)
    for name, value in given.items():
        if name not in row.attributes and not name.startswith("_"):
            raise ValueError(f"the attribute {name!r} is not supported")
        if isinstance(only := row.attributes.get(name), Only) and value != only.value:
            raise ValueError(f"{name}={value!r} is not supported, only {only.value!r}")
    defaults = row.attributes.items()
    return {name: item for name, item in defaults if not isinstance(item, Only | None)} | given


def _check_arity(node: onnx.NodeProto, row: Row) -> None:
    """For an operator without a schema. Its function takes the node, and a macro's a Lowering."""
    try:
        inspect.signature(row.function).bind(*[None] * (1 + row.macro), *node.input)
    except TypeError:
        raise ValueError(f"it cannot take {len(node.input)} inputs") from None


def _check(node: onnx.NodeProto, schema: Any) -> None:
    specs = schema.attributes
    for attribute in node.attribute:
        spec = specs.get(attribute.name)
        if spec is None and not attribute.name.startswith("__"):
            raise ValueError(f"it has no attribute {attribute.name!r} in this opset")
        if spec is not None and attribute.type != int(spec.type):
            raise ValueError(f"the attribute {attribute.name!r} must be of type {spec.type.name}")
    present = {attribute.name for attribute in node.attribute}
    for name, spec in specs.items():
        if spec.required and name not in present:
            raise ValueError(f"the attribute {name!r} is missing")
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ValueError(f"it cannot take {len(node.input)} inputs")
    for name, formal in zip(node.input, schema.inputs, strict=False):
        if not name and formal.option == defs.OpSchema.FormalParameterOption.Single:
            raise ValueError(f"the input {formal.name!r} is missing")


def bind_attributes(node: onnx.NodeProto, given: Mapping[str, AttributeProto]) -> onnx.NodeProto:
    """A copy of a function's node, with the caller's attributes in place of references."""
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    references = [
        (inner, attribute)
        for inner in all_nodes([bound])
        for attribute in inner.attribute
        if attribute.ref_attr_name
    ]
    for inner, attribute in references:
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        else:
            inner.attribute.remove(attribute)
    return bound
