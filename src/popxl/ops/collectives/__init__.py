"""Collectives between replicas, and between the IPUs of one replica.

A ``group`` is a ReplicaGrouping. By default, all replicas take part.
"""

from collections.abc import Sequence
from typing import Any

import torch

from popart._enums import CollectiveOperator, CommGroupType
from popart._variables import CommGroup
from popxl.context import gir
from popxl.errors import UndefinedValue
from popxl.ops import shapes
from popxl.ops.collectives import collectives as functions
from popxl.ops.collectives.collectives import CollectiveOps, to_collective_op
from popxl.ops.transfers import with_meta_shape
from popxl.ops.utils import add_op, choice, emit, handle_negative_axis, numbered, results_of
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor import Tensor
from tremula.plan import Grouping

__all__ = [
    "CommGroup",
    "CommGroupType",
    "all_reduce",
    "all_reduce_identical_grad_inputs",
    "all_reduce_identical_inputs",
    "replica_sharded_slice",
    "replicated_all_gather",
    "replicated_all_reduce",
    "replicated_all_reduce_",
    "replicated_reduce_scatter",
    "replicated_slice",
]

Group = ReplicaGrouping | None


def _members(group: Group) -> Grouping:
    return (group or gir().replica_grouping())._grouping


def _reduction(op: CollectiveOps, group: Group) -> Any:
    operator, members = to_collective_op(op), _members(group)
    return functions.paired(
        lambda x: functions.reduced(x, operator, members), functions.no_gradient
    )


def replicated_all_reduce(t: Tensor, op: CollectiveOps = "add", group: Group = None) -> Tensor:
    """Combine the group's tensors, element by element. It has no gradient."""
    return emit("ReplicatedAllReduce", _reduction(op, group), {"t": t}, folds=False)


def replicated_all_reduce_(t: Tensor, op: CollectiveOps = "add", group: Group = None) -> Tensor:
    function = _reduction(op, group)
    return emit("ReplicatedAllReduceInplace", function, {"t": t}, folds=False, in_place=True)


def replicated_all_gather(
    t: Tensor, axis: int = 0, group: Group = None, output_shape: str = "auto"
) -> Tensor:
    """The group's tensors: along ``axis`` ("concat"), stacked at it ("new_axis"), or as the whole
    that they are shards of ("meta_shape"). "auto" is the last for a shard, and otherwise the first.
    """
    members = _members(group)
    modes = {name: name for name in ("new_axis", "concat", "meta_shape")}
    mode = choice(
        "output_shape", output_shape, modes | {"auto": "meta_shape" if t.meta_shape else "concat"}
    )
    if not isinstance(axis, int) or not -t.rank <= axis < max(t.rank + (mode == "new_axis"), 1):
        raise ValueError(f"Axis should be an int that names an axis of {t}, not {axis!r}.")
    shape = t.meta_shape if mode == "meta_shape" else (members.size, *t.shape)
    gather, own = functions.all_gather(members, shape), handle_negative_axis(t, axis)

    def function(x: torch.Tensor) -> torch.Tensor:
        if mode == "meta_shape":
            return gather(x)
        parts = gather(x).movedim(0, own) if own else gather(x)
        return parts.flatten(own, own + 1) if mode == "concat" and t.rank else parts

    result = emit("ReplicatedAllGather", function, {"t": t}, folds=False, moves=True)
    return with_meta_shape(result, ())


def _scatter(t: Tensor, op: CollectiveOperator, group: Group, sharded: bool) -> Tensor:
    function = functions.reduce_scatter(op, _members(group))
    shard = emit("ReplicatedReduceScatter", function, {"t": t}, folds=False)
    return with_meta_shape(shard, t.shape if sharded else ())


def replicated_reduce_scatter(
    t: Tensor,
    op: CollectiveOps = "add",
    group: Group = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """This replica's flat shard of ``replicated_all_reduce``. It may remember the whole's shape."""
    return _scatter(t, to_collective_op(op), group, configure_output_for_replicated_tensor_sharding)


def replica_sharded_slice(t: Tensor, group: Group = None) -> Tensor:
    """This replica's flat shard of its own ``t``."""
    return _scatter(t, CollectiveOperator.Local, group, True)


def replicated_slice(t: Tensor, axis: int = 0, group: Group = None) -> Tensor:
    """This replica's part of its own ``t``, along ``axis``. An axis of one is left out."""
    size, axis = _members(group).size, handle_negative_axis(t, axis)
    if t.shape[axis] % size:
        raise ValueError(f"{size} replicas cannot equally divide axis {axis} of {t}.")
    others = [other for other in range(t.rank) if other != axis]
    shard = _scatter(shapes.transpose(t, [axis, *others]), CollectiveOperator.Local, group, False)
    shape = [t.shape[other] for other in others]
    if t.shape[axis] == size:
        return shard.reshape(shape)
    return shard.reshape([-1, *shape]).transpose([*range(1, axis + 1), 0, *range(axis + 1, t.rank)])


class _AcrossIpus(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, op: CollectiveOperator, identical: Any, *xs: torch.Tensor) -> Any:
        context.settings = op, identical[::-1]
        total = functions.combined(torch.stack(xs), op)
        return tuple((x if identical[0] else total).clone() for x in xs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        if context.settings[0] not in (CollectiveOperator.Add, CollectiveOperator.Mean):
            functions.no_gradient(gradients[0])
        return None, None, *_AcrossIpus.apply(*context.settings, *gradients)


def _all_reduce(
    ts: Sequence[Tensor], ipus: Sequence[int] | None, op: str, *identical: bool
) -> list[Tensor]:
    operator = to_collective_op(op)
    try:
        places = [t.ipu for t in ts] if ipus is None else list(ipus)
    except UndefinedValue as error:
        raise ValueError("The IPUs of `ts` are not settled. Name them in `ipus`.") from error
    if len(places) != len(ts):
        raise ValueError(f"There are {len(ts)} tensors, but {len(places)} IPUs.")
    own = add_op(
        "AllReduce",
        lambda *xs: _AcrossIpus.apply(operator, identical, *xs),
        numbered("ts", ts),
        [t.dtype for t in ts],
        apart=True,
    )
    own.ipus = places
    return results_of(own)


def all_reduce(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Combine tensors on several IPUs of one replica. Each IPU gets the result."""
    return _all_reduce(ts, ipus, op, False, False)


def all_reduce_identical_inputs(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """The tensors pass as they are, and their gradients are combined."""
    return _all_reduce(ts, ipus, op, True, False)


def all_reduce_identical_grad_inputs(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """The tensors are combined, and their gradients pass as they are."""
    return _all_reduce(ts, ipus, op, False, True)
