"""Refuses a graph whose result would depend on an order that the user has not given."""

import collections
from collections.abc import Sequence

import torch

from popart._errors import popart_exception
from popart._internal.ir import ExecutionContext, Graph, Op, Tensor
from tremula.errors import describe_source


def check_order(graph: Graph) -> None:
    """Each write in place must come before or after every other use of the same memory.

    As in the SDK, a call's writes to its caller's tensors are exempt. They run in written order.
    """
    normal = ExecutionContext.Normal
    order = [op for op in graph.getOpSchedule() if op.settings.executionContext is normal]
    bits = {op: 1 << index for index, op in enumerate(order)}
    earlier: dict[Op, int] = {}
    owners: dict[Tensor, Sequence[Tensor]] = {}
    uses: dict[Tensor, list[tuple[Op, Tensor, bool]]] = collections.defaultdict(list)

    for op in order:
        earlier[op] = bits[op]
        for other in graph.predecessors(op):
            earlier[op] |= earlier.get(other, 0)
        if aliased := [op.inputs[index] for index in op.aliased()]:
            owners[op.outputs[0]] = [x for t in aliased for x in owners.get(t, [t])]
        written = () if op.getCalledGraphs() else op.written()
        for index, tensor in () if op.meaning.restore else op.inputs.items():
            writes = index in written
            for owner in owners.get(tensor, [tensor]):
                for other, theirs, they_write in uses[owner]:
                    unordered = (writes or they_write) and not earlier[op] & bits[other]
                    if unordered and _overlap(tensor, theirs, owner):
                        raise _ambiguity(owner, *((op, other) if writes else (other, op)))
                uses[owner].append((op, tensor, writes))


def _overlap(first: Tensor, second: Tensor, owner: Tensor) -> bool:
    def elements(tensor: Tensor) -> torch.Tensor:
        """Which of the owner's each is, counting from 1, and 0 for another tensor's."""
        op, shape = tensor.producer, tensor.info.shape()
        if tensor is owner:
            return torch.arange(1, tensor.info.nelms() + 1).view(shape)
        if op is None or not op.aliased():
            return torch.zeros(shape, dtype=torch.int64)
        sources = [elements(op.inputs[index]) for index in op.aliased()]
        return op.meaning.function(*sources) if op.meaning.restore else sources[0]

    own = elements(first)
    return bool(torch.isin(own[own > 0], elements(second)).any())


def _ambiguity(tensor: Tensor, writer: Op, other: Op) -> popart_exception:
    return popart_exception(
        f"Inplacing ambiguity detected. {writer.opType()} changes {tensor.id}, which "
        f"{other.opType()} also uses, and nothing says which comes first. Put both in one "
        "`with popxl.in_sequence():`."
        + describe_source(writer.settings.source)
        + describe_source(other.settings.source)
    )
