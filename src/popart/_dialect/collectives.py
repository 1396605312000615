"""The operators of ``ai.graphcore`` that communicate between replicas."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from popart._dialect import names
from popart._dialect.table import dialect_of, macro
from popart._enums import CollectiveOperator, CommGroupType
from popart._variables import CommGroup
from tremula import collectives
from tremula.onnx import Lowering, Node, Value
from tremula.onnx.internal import as_type, signed

_OVER_MEMBERS: dict[CollectiveOperator, Callable[[Tensor], Tensor]] = {
    CollectiveOperator.Mul: lambda members: members.prod(0),
    CollectiveOperator.Min: lambda members: members.amin(0),
    CollectiveOperator.Max: lambda members: members.amax(0),
    CollectiveOperator.LogicalAnd: lambda members: members.bool().all(0),
    CollectiveOperator.LogicalOr: lambda members: members.bool().any(0),
}


def _group(lowering: Lowering, node: Node) -> tuple[int, int]:
    """The size and the stride."""
    kind, size = node.annotations.get(names.COMM_GROUP, (CommGroupType.All, 0))
    if dialect_of(lowering).building:
        return size or 1, 1
    grouping = CommGroup(kind, size).toReplicaGrouping(dialect_of(lowering).options.replicas)
    return grouping.getGroupSize(), grouping.getStride()


def _reduce(node: Node, x: Tensor, size: int, stride: int) -> Tensor:
    operator = CollectiveOperator(node.get(names.COLLECTIVE_OPERATOR, CollectiveOperator.Add))
    if operator is CollectiveOperator.Local:
        return x
    if operator in _OVER_MEMBERS:
        members = collectives.all_gather(signed(x), size, stride)
        return as_type(_OVER_MEMBERS[operator](members), x.dtype)
    term = signed(x).square() if operator is CollectiveOperator.SquareAdd else signed(x)
    total = collectives.all_reduce(term, size, stride)
    return as_type(total / size if operator is CollectiveOperator.Mean else total, x.dtype)


@macro("ReplicatedAllReduce")
def all_reduce(lowering: Lowering, node: Node, x: Value) -> Value:
    group = _group(lowering, node)
    return lowering.emit(lambda node, data: _reduce(node, data, *group), node, x, folds=False)


@macro("ReplicatedReduceScatter")
def reduce_scatter(lowering: Lowering, node: Node, x: Value) -> Value:
    size, stride = _group(lowering, node)

    def scatter(node: Node, data: Tensor) -> Tensor:
        flat = _reduce(node, data, size, stride).reshape(-1)
        shards = F.pad(flat, (0, -len(flat) % size)).reshape(size, -1)
        return shards.index_select(0, collectives.replica_index(size, stride).view(1)).squeeze(0)

    return lowering.emit(scatter, node, x, folds=False)
