"""The mesh: which process and which device run each stage of each replica.

A *rank* is a run of a process's replicas that share their devices, and so run as one
computation. Each rank gets a Plan in which it is a process of its own, so the transforms and
their collectives need not know whether its neighbours are threads or processes.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tremula.errors import DeviceError, InputError, PlanError
from tremula.graph import Key
from tremula.plan import Keep, Plan
from tremula.program import Program
from tremula.runtime import exchange, process_group  # noqa: F401 (it registers the collectives)
from tremula.runtime.team import Team

Row = tuple[torch.device, ...]
"""The real device of each of a replica's virtual IPUs."""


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


class Mesh:
    """This process's ranks."""

    def __init__(self, program: Program, plan: Plan, rows: Sequence[Row]) -> None:
        """``rows`` has the devices of each rank."""
        self._program, self._plan, self.rows = program, plan, rows
        self.plans, count = [plan], len(rows)
        if count > 1:
            each, first = plan.replicas // count, plan.process_index * count
            plan = replace(plan, replicas=each, processes=plan.processes * count, input_groups=())
            self.plans = [replace(plan, process_index=first + index) for index in range(count)]
        self.each = Team(count, self._plan.process_index).run
        """Runs a function of a rank's index in every rank."""

    def call(
        self, run: Callable[[int, Sequence[Tensor]], list[Tensor]], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Give each rank its replicas' inputs, and join the outputs."""
        if len(self.rows) == 1:
            return run(0, inputs)
        plan, program = self._plan, self._program
        if len(inputs) != len(program.inputs):
            raise InputError(f"Expected {len(program.inputs)} input tensors, not {len(inputs)}.")
        shares = [self._share_out(index, x) for index, x in enumerate(inputs)]
        results = self.each(lambda rank: run(rank, [share[rank] for share in shares]))
        for index, x in enumerate(inputs):
            if Key("input", index) in program.graph.outputs:
                groups = self._plan.groups_of_input(index)
                changed = torch.cat(shares[index], 1)[:, [*map(groups.index, sorted({*groups}))]]
                x.detach().copy_(changed.view(x.shape))
        joined = results[0]  # What follows the outputs is the same in all ranks.
        for index in range(len(program.outputs)):
            axis = 2 if plan.output_mode(index).keep is Keep.ALL else 0
            joined[index] = torch.cat(
                [own[index].to(joined[index].device) for own in results], axis
            )
        return joined

    def _share_out(self, index: int, x: Tensor) -> list[Tensor]:
        groups, spec = self._plan.groups_of_input(index), self._program.inputs[index]
        shape = torch.Size((self._plan.micro_batches, max(groups) + 1, *spec.shape))
        if x.numel() != shape.numel():
            raise InputError(
                f"Input {index} has {x.numel()} elements, but one call takes {shape.numel()}: "
                f"{shape[:2].numel()} micro-batches of shape {[*spec.shape]}."
            )
        grid, each = x.detach().reshape(shape), self.plans[0].replicas
        return [grid[:, groups[first : first + each]] for first in range(0, len(groups), each)]


def place(plan: Plan, devices: Sequence[torch.device], ipus: int) -> list[Row]:
    """The devices of each rank. ``devices`` has ``ipus`` for each replica in turn."""
    if len(devices) < ipus:
        raise DeviceError(f"The model needs {ipus * plan.replicas} IPUs, but has {len(devices)}.")
    devices = _common_to_all(plan, devices[: ipus * plan.replicas])
    distinct: dict[frozenset[torch.device], Row] = {}
    for row in (tuple(devices[r * ipus : (r + 1) * ipus]) for r in range(len(devices) // ipus)):
        distinct.setdefault(frozenset(row), row)
    rows = list(distinct.values())
    if len({tuple(map(row.index, row)) for row in rows}) > 1:
        raise DeviceError(f"The stages of every replica must share devices alike, unlike {rows}.")
    # Ranks have equally many replicas, so some may have to share their devices.
    count = next(n for n in range(len(rows), plan.replicas + 1) if plan.replicas % n == 0)
    return [rows[index % len(rows)] for index in range(count)]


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
