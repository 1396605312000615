"""Between a variable's array on the host and its rows in the State, for groups or replicas."""

import numpy as np
import torch

from popart._errors import popart_exception
from popart._internal.ir import Tensor
from popart._internal.ir.tensor import RemoteBuffer
from popart._internal.types import from_host, to_host
from tremula.errors import describe_source
from tremula.plan import Grouping


def check_entry(variable: Tensor, buffer: RemoteBuffer, offset: int) -> None:
    """Not before the session, because a buffer may still be resized."""
    own, entry, shards = variable.info, buffer.info, variable.storage.shards
    room = entry.nelms() * (max(shards, default=0) + 1)
    fits = room >= own.nelms() if shards else room == own.nelms()
    if not (fits and own.dataType() == entry.dataType() and 0 <= offset < buffer.entries):
        raise popart_exception(
            f"The variable {variable} does not fit at offset {offset} of a remote buffer that has "
            f"{buffer.entries} entries of {entry.data_type_lcase()}{entry.shape()}."
            + describe_source(variable.storage.source)
        )


def regular(assignment: list[int]) -> Grouping | None:
    """The size and stride that give each replica this group, if any do."""
    first = [replica for replica, group in enumerate(assignment) if group == 0]
    found = Grouping(len(first), first[1] if len(first) > 1 else 1)
    return found if [*map(found.group_of, range(len(assignment)))] == assignment else None


def grouping(variable: Tensor) -> Grouping | None:
    """Which replicas can share one copy, as long as none changes it. None: all."""
    storage = variable.storage
    if storage.shards:
        return Grouping()
    return regular(storage.assignment) or Grouping() if any(storage.assignment) else None


def _assignment(variable: Tensor, replicas: int) -> list[int]:
    own = variable.storage.assignment
    if len(variable.storage.shards or own) not in (0, replicas):
        raise popart_exception(
            f"The variable {variable.id} was divided among another number of replicas than "
            f"{replicas}. Set the Ir's replication factor before making variables."
        )
    return own or [0] * replicas


def to_device(
    variable: Tensor, shape: tuple[int, ...], rows: Grouping | None, replicas: int
) -> torch.Tensor:
    """``shape`` is what a replica holds."""
    x, storage = from_host(variable.data, variable.info.dataType()), variable.storage
    groups = _assignment(variable, replicas)
    if rows is None:
        return x.reshape(shape)
    if rows.size > 1 or (not storage.shards and groups == [*range(replicas)]):
        return x.reshape(-1, *shape)
    x = x.reshape(max(groups) + 1, -1)
    if storage.shards:
        count, length = max(storage.shards) + 1, torch.Size(shape).numel()
        x = torch.nn.functional.pad(x, (0, count * length - x.shape[1]))
        return x.view(len(x), count, *shape)[groups, storage.shards]
    return x[groups].view(replicas, *shape)


def from_device(variable: Tensor, x: torch.Tensor, replicas: int) -> None:
    """``x`` has every replica's part."""
    storage, groups = variable.storage, _assignment(variable, replicas)
    members = [[r for r in range(replicas) if groups[r] == g] for g in range(max(groups) + 1)]
    rows, count = x.reshape(replicas, -1), max(storage.shards, default=0) + 1

    def value_at(replica: int) -> torch.Tensor:
        peers = members[groups[replica]]
        first = peers.index(replica) // count * count
        return rows[peers[first : first + count]].flatten()[: variable.info.nelms()]

    def values_at(chosen: list[int]) -> np.ndarray:
        stacked = torch.stack([*map(value_at, chosen)]) if replicas > 1 else rows
        return to_host(stacked, variable.info.dataType())

    data = values_at([peers[0] for peers in members]).reshape(variable.data.shape)
    if isinstance(variable.data, np.memmap):
        variable.data[...] = data
        variable.data.flush()
    else:
        variable.data = data
    if storage.all_replicas:
        storage.retrieved = values_at([*range(replicas)]).reshape(-1, *variable.info.shape())


def on_host(variable: Tensor, replicas: int) -> np.ndarray:
    storage = variable.storage
    if not storage.all_replicas or replicas == 1:
        return variable.data
    if storage.retrieved is not None:
        return storage.retrieved
    return variable.data.reshape(-1, *variable.info.shape())[_assignment(variable, replicas)]


def write(variable: Tensor, data: np.ndarray) -> None:
    if isinstance(variable.data, np.memmap) and variable.data.flags.writeable:
        variable.data[...] = data
    else:
        variable.data = np.array(data, order="C")
    variable.storage.retrieved = None
