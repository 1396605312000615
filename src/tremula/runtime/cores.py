"""Shares a host's cores out, so that the instances' thread pools do not fight over them."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Share:
    cpus: tuple[int, ...]
    """Empty if there are too few to divide."""
    threads: int


def share_out(cores: Sequence[Sequence[int]], instances: int, quota: float | None) -> list[Share]:
    """Give each instance a run of whole cores. Each core is the list of its hardware threads."""
    if len(cores) < instances:
        cores = [[cpu] for core in cores for cpu in core]
    if len(cores) < instances:
        return [Share((), 1)] * instances
    # Instances wait for each other at every step, so a spare core would speed nothing up.
    threads = max(1, int(min(len(cores), quota or len(cores))) // instances)
    bounds = [index * len(cores) // instances for index in range(instances + 1)]
    return [
        Share(tuple(cpu for core in cores[first:last] for cpu in core), threads)
        for first, last in itertools.pairwise(bounds)
    ]


def usable_cores() -> list[list[int]]:
    """The cores that this process may use, socket by socket."""
    if not hasattr(os, "sched_getaffinity"):
        return [[cpu] for cpu in range(os.cpu_count() or 1)]
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            socket = int((topology / "physical_package_id").read_text())
            core = int((topology / "core_id").read_text())
        except (OSError, ValueError):
            socket, core = 0, cpu
        cores.setdefault((socket, core), []).append(cpu)
    return [cores[key] for key in sorted(cores)]


def container_quota() -> float | None:
    """How many cores' worth of time the container may use, if it is limited."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    return None
