"""Variables: in the main graph or in a remote buffer, whole or sharded among replicas."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import popart
from popart._internal import ir as _ir
from popart._internal.ir.tensor import Storage
from popxl import dtypes, ops
from popxl.context import _execution_context, gcg, gir, gmg
from popxl.remote_buffer import RemoteBuffer
from popxl.replica_grouping import ReplicaGrouping, retrieval
from popxl.tensor import Tensor, Variable
from popxl.utils import to_numpy
from tremula.errors import user_source


def variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A tensor of the main graph that starts as a copy of ``data``, or lives in an ``np.memmap``.

    With several groups of replicas, ``data`` has a first axis for them. The host gets back the
    value of each group's first replica or, with ``retrieval_mode="all_replicas"``, of every one.
    """
    graph = gcg()
    if graph is not gmg():
        raise ValueError(
            "You cannot initialise a variable tensor within a graph other than the main graph. "
            "Make it there, and pass it in through `popxl.graph_input`."
        )
    id, mapped = graph._create_tensor_id(name), isinstance(data, np.memmap)
    array = to_numpy(data, dtype, downcast, not mapped, log2_scale, nan_on_overflow)
    if mapped and replica_grouping and not replica_grouping.is_const:
        popart.getLogger("popxl").warn(
            f"For {id} you have passed np.memmap data and a non-const replica grouping. As on an "
            "IPU, the variable is a copy, and its file stays as it is."
        )
        array = np.array(array)

    shape = _shape_on_replica(array.shape, replica_grouping)
    info = _ir.TensorInfo(dtypes.dtype.as_dtype(array.dtype)._pb_dtype, shape)
    every = retrieval(retrieval_mode) is popart.VariableRetrievalMode.AllReplicas
    grouped = replica_grouping and replica_grouping.num_groups > 1
    assignment = replica_grouping.assignment if replica_grouping and grouped else []
    tensor = graph._pb_graph.add_tensor(id, info, "Variable")
    tensor.data, tensor.storage = array, Storage(assignment, every, user_source())
    own = Tensor._from_pb_tensor(tensor)
    own._grouping = replica_grouping
    return own


def _shape_on_replica(shape: Sequence[int], grouping: ReplicaGrouping | None) -> tuple[int, ...]:
    if grouping is None or grouping.num_groups == 1:
        return tuple(shape)
    if tuple(shape[:1]) != (grouping.num_groups,):
        raise popart.popart_exception(
            f"The data for {grouping.num_groups} groups of replicas needs a first axis of that "
            f"length, but has shape {list(shape)}."
        )
    return tuple(shape[1:])


def _put(own: Variable, buffer: RemoteBuffer, offset: int) -> Variable:
    if offset in (held := buffer._pb_buffer.variables):
        raise ValueError(f"Offset {offset} of the remote buffer holds {held[offset].id} already.")
    held[int(offset)], own._pb_tensor.storage.buffer = own._pb_tensor, buffer._pb_buffer
    return own


def remote_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A variable that is an entry of a remote buffer. Only ``remote_store`` changes it."""
    sharing = replica_grouping, retrieval_mode
    own = variable(data, dtype, name, downcast, *sharing, log2_scale, nan_on_overflow)
    return _put(own, remote_buffer, offset)


def remote_replica_sharded_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A remote variable of which each replica holds a flat shard, of the buffer's shape."""
    if gir().replication_factor < 2:
        raise ValueError("A replica sharded variable needs a replication factor above 1.")
    sharing = replica_grouping, retrieval_mode
    own = variable(data, dtype, name, downcast, *sharing, log2_scale, nan_on_overflow)
    if remote_buffer.meta_shape not in ((), own.shape):
        raise ValueError(
            f"Cannot use a buffer whose meta_shape is {remote_buffer.meta_shape} for a replica "
            f"sharded variable of shape {own.shape}."
        )
    remote_buffer.meta_shape = own.shape

    grouping, length = (
        own.replica_grouping.const_rg._grouping,
        math.prod(remote_buffer.tensor_shape),
    )
    divisors = (n for n in range(1, grouping.size + 1) if grouping.size % n == 0)
    count = remote_buffer._pb_buffer.shard_over or next(
        (n for n in divisors if n * length >= own.nelms), 1
    )
    replicas = range(gir().replication_factor)
    own._pb_tensor.storage.shards = [grouping.members(r).index(r) % count for r in replicas]
    if grouping.size % count:
        raise ValueError(f"The buffer's {count} shards do not divide a group of {grouping.size}.")
    return _put(own, remote_buffer, offset)


def replica_sharded_buffer(
    shape: Sequence[int],
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """A buffer for shards of tensors that have ``shape`` on the host.

    ``shard_over`` replicas, by default a whole group, hold one copy between them.
    """
    grouping = replica_grouping or gir().replica_grouping()
    size = grouping.const_rg.group_size
    count = size if shard_over is None else int(shard_over)
    if count < 1 or size % count:
        raise ValueError(f"shard_over ({count}) must divide the replica group size ({size}).")
    whole = tuple(shape[grouping.num_groups > 1 :])
    buffer = RemoteBuffer((-(-math.prod(whole) // count),), dtype, entries)
    buffer.meta_shape, buffer._pb_buffer.shard_over = whole, count
    return buffer


def replica_sharded_variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> tuple[Variable, Tensor]:
    """The variable, for the host, and this replica's shard, for the graph to read and change."""
    array = to_numpy(data, dtype, downcast, False, log2_scale, nan_on_overflow)
    dtype = dtypes.dtype.as_dtype(array.dtype)
    buffer = replica_sharded_buffer(array.shape, dtype, replica_grouping, shard_over)
    own = remote_replica_sharded_variable(
        array, buffer, 0, dtype, name, downcast, replica_grouping, retrieval_mode
    )
    with _execution_context(_ir.ExecutionContext.WeightsFromHostFragment):
        shard = ops.remote_load(buffer, 0, f"{own.name}_rts")
    with _execution_context(_ir.ExecutionContext.WeightsToHostFragment):
        ops.remote_store(buffer, 0, shard)
    return own, shard
