"""Which nodes read and make which tensors, and an order to run them in."""

import heapq
from collections.abc import Collection, Container, Iterable, Iterator, Sequence

import onnx

from tremula.onnx._errors import LimitError, ModelError, raise_together
from tremula.onnx._limits import MAX_NESTING


def describe(node: onnx.NodeProto) -> str:
    """Names a node in errors: by its name, or else by its first output."""
    kind = node.op_type if str(node.op_type).isidentifier() else repr(node.op_type)
    if node.name or not node.output:
        return f"{kind} node {node.name!r}"
    return f"{kind} node with output {node.output[0]!r}"


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [
        graph
        for attribute in node.attribute
        for graph in ([attribute.g] if attribute.HasField("g") else attribute.graphs)
    ]


def check_nesting(depth: int, node: onnx.NodeProto) -> None:
    if depth > MAX_NESTING:
        raise LimitError(
            f"Subgraphs and functions nest more than {MAX_NESTING} deep at {describe(node)}. "
            "A function may be calling itself."
        )


def all_nodes(nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Iterator[onnx.NodeProto]:
    """The nodes and those of their subgraphs."""
    for node in nodes:
        check_nesting(depth, node)
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node, depth + 1)


def tensors_of(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor in a model, and an empty one for each attribute that holds none."""
    graphs = [model.graph]
    attributes = [item for function in model.functions for item in function.attribute_proto]
    for owner in (model.graph, *model.functions):
        for node in all_nodes(owner.node):
            graphs += subgraphs(node)
            attributes += node.attribute
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors)
        sparse += (attribute.sparse_tensor, *attribute.sparse_tensors)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def initializers(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    return {
        **{tensor.name: tensor for tensor in graph.initializer},
        **{tensor.values.name: tensor for tensor in graph.sparse_initializer},
    }


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the outer tensors that its subgraphs use."""
    names = list(node.input)
    for graph in subgraphs(node):
        # Some writers list the outer tensors that a subgraph uses after its own inputs.
        bound = graph.input[: 0 if node.op_type == "If" else len(node.input)]
        local = {*initializers(graph), *(info.name for info in bound)}
        local.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        used += [info.name for info in graph.output]
        names += [name for name in used if name not in local]
    return [name for name in names if name]


def ordered(nodes: Sequence[onnx.NodeProto], given: Container[str]) -> list[onnx.NodeProto]:
    """The nodes with producers first, and otherwise in their own order."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise ModelError(
                    f"Tensor {name!r} is made by both {describe(nodes[producers[name]])} "
                    f"and {describe(node)}."
                )
            producers[name] = index
    waiting: list[set[int]] = []
    consumers: list[list[int]] = [[] for _ in nodes]
    missing: dict[str, onnx.NodeProto] = {}
    for index, node in enumerate(nodes):
        names = reads(node)
        for name in names:
            if name not in producers and name not in given:
                missing.setdefault(name, node)
        waiting.append({producers[name] for name in names if name in producers})
        for producer in waiting[-1]:
            consumers[producer].append(index)
    raise_together(
        ModelError(
            f"{describe(node)} reads tensor {name!r}, which is neither an input, "
            "an initializer nor the output of a node."
        )
        for name, node in missing.items()
    )
    ready = [index for index, pending in enumerate(waiting) if not pending]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for consumer in consumers[index]:
            waiting[consumer].remove(index)
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if len(order) < len(nodes):
        cycle = " <- ".join(describe(nodes[index]) for index in _cycle(waiting))
        raise ModelError(f"The graph has a cycle: {cycle}.")
    return order


def _cycle(waiting: list[set[int]]) -> list[int]:
    index = next(index for index, pending in enumerate(waiting) if pending)
    positions: dict[int, int] = {}
    while index not in positions:
        positions[index] = len(positions)
        index = min(waiting[index])
    return [*list(positions)[positions[index] :], index]


def needed(
    order: Sequence[onnx.NodeProto],
    outputs: Iterable[str],
    effects: Collection[tuple[str, str]] = (),
) -> list[onnx.NodeProto]:
    """Those of the ordered nodes that the outputs, or the operators in ``effects``, depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(order):
        if wanted.intersection(node.output) or (
            effects and any((inner.domain, inner.op_type) in effects for inner in all_nodes([node]))
        ):
            wanted.update(reads(node))
            kept.append(node)
    return kept[::-1]
