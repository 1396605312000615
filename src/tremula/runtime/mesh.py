"""The mesh: which process and which device run each stage of each replica.

A *rank* is a run of a process's replicas that share their devices, and so run as one
computation. Each rank gets a Plan in which it is a process of its own, so the transforms and
their collectives need not know whether its neighbours are threads or processes.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tremula.errors import DeviceError, PlanError
from tremula.plan import Plan
from tremula.program import Program
from tremula.runtime import process_group


@dataclass(frozen=True)
class Rank:
    plan: Plan
    devices: tuple[torch.device, ...]
    """One for each virtual IPU of a replica."""


def ipus_per_replica(program: Program) -> int:
    return max((block.ipu for block in program.blocks), default=0) + 1


def place_of_process(replicas: int, total: int, first: int) -> tuple[int, int]:
    """The index of a process with ``replicas`` from ``first`` on, and the number of processes."""
    if total % replicas or first % replicas or not 0 <= first < total:
        raise PlanError(
            f"globalReplicationFactor ({total}) and globalReplicaOffset ({first}) must be "
            f"multiples of this process's replicas ({replicas}), with the offset below the "
            "factor. Under poprun, let popdist set all three."
        )
    return first // replicas, total // replicas


def ranks_of(plan: Plan, devices: Sequence[torch.device], stages: int) -> tuple[Rank, ...]:
    """This process's ranks. ``devices`` has ``stages`` for its first replica, its second..."""
    if len(devices) < stages:
        raise DeviceError(f"The model needs {stages * plan.replicas} IPUs, but has {len(devices)}.")
    devices = _common_to_all(plan, devices[: stages * plan.replicas])
    by_replica = (
        tuple(devices[i : i + stages]) for i in range(0, len(devices) - stages + 1, stages)
    )
    distinct: dict[frozenset[torch.device], tuple[torch.device, ...]] = {}
    for row in by_replica:
        distinct.setdefault(frozenset(row), row)
    rows = list(distinct.values())
    if len({tuple(map(row.index, row)) for row in rows}) > 1:
        raise DeviceError(f"Every replica's stages must share devices alike, unlike {rows}.")
    # Ranks have equally many replicas, so some may have to share a device.
    count = next(n for n in range(len(rows), plan.replicas + 1) if plan.replicas % n == 0)
    if count > 1:
        each, first = plan.replicas // count, plan.process_index * count
        plan = replace(plan, replicas=each, processes=plan.processes * count, input_groups=())
        plan = replace(plan, process_index=first)
    return tuple(
        Rank(replace(plan, process_index=plan.process_index + index), rows[index % len(rows)])
        for index in range(count)
    )


def _common_to_all(plan: Plan, devices: Sequence[torch.device]) -> Sequence[torch.device]:
    """Processes with different numbers of devices would cut their collectives differently."""
    process_group.ensure(plan.process_index, plan.processes)
    own = list(dict.fromkeys(devices))
    if plan.processes == 1 or len(own) <= (fewest := process_group.fewest_devices()):
        return devices
    warnings.warn(
        f"Another process has only {fewest} devices, so {len(own) - fewest} here stay idle. "
        "Give every process equally many.",
        stacklevel=1,
    )
    return [own[index % fewest] for index in range(len(devices))]
