"""Which initializers are weights. A file does not say, so this goes by how each is used."""

from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import defs

from tremula.onnx import _schemas as schemas
from tremula.onnx._node import Value
from tremula.onnx._structure import all_nodes, needed, ordered, reads, subgraphs
from tremula.onnx._table import STANDARD

_NO_GRADIENT = defs.OpSchema.DifferentiationCategory.NonDifferentiable
_PASSING = {
    **dict.fromkeys(("Shape", "Size", "Range", "RandomNormalLike", "RandomUniformLike"), ()),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"), ()),
    **dict.fromkeys(
        ("GatherBlockQuantized", "DynamicQuantizeLSTM", "QGemm", "QLinearConv", "QLinearMatMul"), ()
    ),
    "BatchNormalization": (0, 1, 2),
    "CastLike": (0,),
    "DynamicQuantizeMatMul": (4,),
    "GroupQueryAttention": (0, 1, 2, 3, 4, 10, 11),
    "MatMulBnb4": (0,),
    "MatMulIntegerToFloat": (6,),
    "MatMulNBits": (0, 5),
    "QAttention": (2,),
    "QEmbedLayerNormalization": (),
    "RotaryEmbedding": (0,),
}
"""The inputs through which an operator trains weights, where its schema does not say."""
_ROUNDING = (
    "QuantizeLinear",
    "DynamicQuantizeLinear",
    "DynamicQuantizeMatMul",
    "DynamicQuantizeLSTM",
)
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu")


def _passing(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Iterator[str]:
    domain = schemas.domain_of(node)
    row = STANDARD.find(domain, node.op_type, opsets.get(domain, 0))
    schema = schemas.find_schema(domain, node.op_type, opsets.get(domain, 0))
    formals = schema.inputs if schema else []
    for index, name in enumerate(node.input):
        if node.op_type in _PASSING:
            passes = index in _PASSING[node.op_type]
        else:
            stops = index < len(formals) and formals[index].differentiation_category == _NO_GRADIENT
            passes = not stops and not (row and (row.concrete or index in row.static))
        if passes:
            yield name


def _reached(model: onnx.ModelProto, outputs: Sequence[str]) -> set[str]:
    """The tensors that the outputs' gradients reach whole.

    What also feeds a quantised activation would get only the part that goes round it, by a residual
    connection. That part need not even lead downhill.
    """
    opsets, functions = schemas.opsets_of(model), schemas.functions_of(model.functions)
    inside: dict[tuple[str, str, str], set[str]] = {}

    def walk(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> set[str]:
        found = set(outputs)
        for node in reversed(ordered(nodes, {x for item in nodes for x in reads(item)})):
            if found.isdisjoint(node.output):
                continue
            if function := functions.get(key := schemas.function_key(node)):
                if key not in inside:
                    inside[key] = set()  # It may call itself.
                    inside[key] = walk(function.node, function.output)
                pairs = zip(node.input, function.input, strict=False)
                found.update(outer for outer, inner in pairs if inner in inside[key])
            else:
                found.update(_passing(node, opsets))
            for graph in subgraphs(node):
                found |= walk(graph.node, [info.name for info in graph.output])
        return found - {""}

    main = model.graph.node
    nodes = needed(ordered(main, {x for node in main for x in reads(node)}), outputs)
    rounded = {x for node in all_nodes(nodes) if node.op_type in _ROUNDING for x in node.input[:1]}
    if rounded:
        inner = [graph.node for node in all_nodes(nodes) for graph in subgraphs(node)]
        for group in (*reversed(inner), nodes):
            rounded = walk(group, list(rounded))
    return walk(nodes, outputs) - rounded


def weights_of(
    model: onnx.ModelProto, stored: Mapping[str, Value], outputs: Sequence[str]
) -> list[str]:
    """A lone number is part of a formula, unless a layer has it as its weight or bias."""
    nodes = list(all_nodes(model.graph.node))
    products = {node.output[0] for node in nodes if node.op_type == "MatMul"}
    of_layers = {
        name
        for node in nodes
        if node.op_type in _LAYERS
        or node.op_type.endswith("Normalization")
        or (node.op_type == "Add" and products.intersection(node.input))
        for name in node.input
    }
    reached = _reached(model, outputs)
    return [
        name
        for name, value in stored.items()
        if name in reached
        and can_train(value)
        and (value.tensor.numel() > 1 or (value.shape and name in of_layers))
    ]


def can_train(value: Value) -> bool:
    return value.dtype.is_floating_point and value.dtype.itemsize > 1


def statistics_of(model: onnx.ModelProto, stored: Mapping[str, Value]) -> list[str]:
    norms = (node for node in all_nodes(model.graph.node) if node.op_type == "BatchNormalization")
    return list(dict.fromkeys(x for node in norms for x in node.input[3:] if x in stored))
