"""What is wrong with a model, found before it runs, and reported all at once."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence

import onnx

from tremula.errors import TremulaError
from tremula.onnx import _schemas as schemas
from tremula.onnx._dialect import Dialect
from tremula.onnx._errors import ModelError, collecting, raise_together
from tremula.onnx._node import Value, constant_of
from tremula.onnx._step import Step, blaming
from tremula.onnx._structure import (
    all_nodes,
    describe,
    initializers,
    needed,
    ordered,
    reads,
)
from tremula.onnx._table import STANDARD
from tremula.onnx._types import torch_dtype


def check_model(model: onnx.ModelProto, dialect: Dialect | None = None) -> None:
    """Raises for what is wrong whatever the shapes: unknown operators, cycles, loose ends."""
    dialect, faults = dialect or Dialect(), list[TremulaError]()
    opsets = {**dialect.opsets, **schemas.opsets_of(model)}
    with collecting(faults):
        functions = schemas.functions_of(model.functions)
        schemas.check_operators(model.graph.node, opsets, functions, dialect)
    with collecting(faults):
        _checked_order(model.graph)
    raise_together(faults)


def _checked_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    for items in (graph.input, graph.initializer):
        for name, count in Counter(item.name for item in items).items():
            if count > 1:
                raise ModelError(f"The model defines tensor {name!r} {count} times.")
    given = {*initializers(graph), *(info.name for info in graph.input)}
    order = ordered(graph.node, given)
    for node in order:
        for name in given.intersection(node.output):
            raise ModelError(f"{describe(node)} makes {name!r}, which is an input or initializer.")
    return order


def read_checked(model: onnx.ModelProto, outputs: Sequence[str]) -> dict[str, Value]:
    """The initializers that the outputs need, or one error for all that stands in their way."""
    graph, opsets = model.graph, schemas.opsets_of(model)
    functions = schemas.functions_of(model.functions)
    nodes, structure, faults = list(graph.node), list[TremulaError](), list[TremulaError]()
    with collecting(structure):
        nodes = needed(_checked_order(graph), outputs)
    with collecting(faults):
        schemas.check_operators(nodes, opsets, functions, Dialect())
    for node in all_nodes(nodes):
        version = opsets.get(schemas.domain_of(node), 0)
        row = STANDARD.find(schemas.domain_of(node), node.op_type, version)
        if row and schemas.function_key(node) not in functions:
            with collecting(faults), blaming(lambda node=node: describe(node)):  # type: ignore[misc]
                for item in schemas.attributes_of(node, version, row).values():
                    if isinstance(item, onnx.TensorProto):
                        constant_of(item)
    used, stored = {*outputs, *(name for node in nodes for name in reads(node))}, {}
    for info in graph.input:
        if info.name in used and info.type.tensor_type.elem_type:
            with collecting(faults), blaming(lambda info=info: f"input {info.name!r}"):  # type: ignore[misc]
                torch_dtype(info.type.tensor_type.elem_type)
    protos = initializers(graph)
    for name in filter(used.__contains__, protos):
        with collecting(faults):
            stored[name] = constant_of(protos[name])
    made = {*protos, *(x.name for x in graph.input), *(x for node in nodes for x in node.output)}
    faults += (ModelError(f"The model has no tensor {x!r}.") for x in outputs if x not in made)
    raise_together([*faults, *structure])
    return stored


def check_memory(inputs: Mapping[str, Value], steps: Sequence[Step]) -> None:
    """Raises for the tensors that are each larger than this machine's memory."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    values = {value: f"input {name!r}" for name, value in inputs.items()}
    for step in steps:
        values.update((x, f"the result of {step.node}") for x in step.outputs if _size(x) > memory)
    listing = "".join(
        f"\n  {name}: {list(value.shape)}, {_size(value) / 2**30:,.1f} GiB"
        for value, name in values.items()
        if _size(value) > memory
    )
    if listing:
        raise ModelError(
            f"These tensors do not fit in this machine's {memory / 2**30:,.1f} GiB of memory:"
            f"{listing}\nUse a smaller batch, or smaller inputs."
        )


def _size(value: Value) -> int:
    return value.tensor.untyped_storage().nbytes()
