"""This process's place in a job, read from its launcher's environment. Imports no torch."""

import os
import re
from dataclasses import dataclass

from tremula.errors import DeviceError


@dataclass(frozen=True)
class Launch:
    launcher: str | None = None
    """None for a process that was started on its own."""
    index: int = 0
    count: int = 1
    local_index: int = 0
    """The place among the job's processes on this host."""
    local_count: int | None = 1
    """None if the launcher does not tell. The job is then taken to span hosts."""
    job: str = ""
    """Text that all processes of the job share, and other jobs do not."""
    first_host: str | None = None
    """Where process 0 runs, if the launcher tells."""
    own_gpus: int = 0
    """How many GPUs the launcher has set aside for each process, if it has."""

    def __post_init__(self) -> None:
        local_count = self.count if self.local_count is None else self.local_count
        if not (self.index < self.count and self.local_index < local_count <= self.count):
            raise DeviceError(
                f"The environment from {self.launcher} contradicts itself: this is process "
                f"{self.index} of {self.count}, and {self.local_index} of {self.local_count} on "
                "its host. Unset the variables that another launcher left behind."
            )

    @property
    def single_host(self) -> bool:
        return self.local_count == self.count


def number(name: str, default: int | None = None, minimum: int = 0) -> int:
    """The whole number in an environment variable, which must be set if there is no default."""
    text = os.environ.get(name, "").strip()
    if not text and default is not None:
        return default
    if not text.isdecimal() or int(text) < minimum:
        raise DeviceError(
            f"{name} must be a whole number of at least {minimum}, not {text!r}. Correct it."
        )
    return int(text)


def current() -> Launch:
    """Launchers nest (srun starts mpirun or torchrun), so the innermost is tried first."""
    environment = os.environ
    if "RANK" in environment and "WORLD_SIZE" in environment:
        job = environment.get("TORCHELASTIC_RUN_ID", "")
        return Launch(
            "poprun" if job.startswith("poprun-") else "torchrun",
            number("RANK"),
            number("WORLD_SIZE"),
            number("LOCAL_RANK", number("RANK")),
            number("LOCAL_WORLD_SIZE", 0) or guess_local_count(number("WORLD_SIZE")),
            f"{job}/{number('TORCHELASTIC_RESTART_COUNT', 0)}",
        )
    if "OMPI_COMM_WORLD_SIZE" in environment:
        index, count = number("OMPI_COMM_WORLD_RANK"), number("OMPI_COMM_WORLD_SIZE")
        return Launch(
            "mpirun",
            index,
            count,
            number("OMPI_COMM_WORLD_LOCAL_RANK", index),
            number("OMPI_COMM_WORLD_LOCAL_SIZE", count),
            environment.get("PMIX_NAMESPACE", ""),
        )
    if "MPI_LOCALNRANKS" in environment:  # MPICH and Intel MPI
        return Launch(
            "mpirun",
            number("PMI_RANK"),
            number("PMI_SIZE"),
            number("MPI_LOCALRANKID"),
            number("MPI_LOCALNRANKS"),
        )
    # A batch script has no step, and an interactive shell is a step of one task.
    if number("SLURM_STEP_NUM_TASKS", 1) > 1:
        return Launch(
            "srun",
            number("SLURM_PROCID"),
            number("SLURM_STEP_NUM_TASKS"),
            number("SLURM_LOCALID"),
            _slurm_local_count(),
            f"{environment.get('SLURM_JOB_ID')}.{environment.get('SLURM_STEP_ID')}",
            _slurm_first_host(),
            _slurm_gpus_per_task(),
        )
    return Launch()


def guess_local_count(count: int) -> int | None:
    """Where nothing else tells, processes that meet on loopback share a host."""
    address = os.environ.get("MASTER_ADDR") or "localhost"
    return count if address in ("localhost", "::1") or address.startswith("127.") else None


def _slurm_local_count() -> int:
    """``2(x3),1`` means two tasks on each of three nodes, and one on a fourth."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    counts = [
        int(tasks)
        for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
        for _ in range(int(nodes or 1))
    ]
    node = number("SLURM_NODEID", 0)
    if node >= len(counts):
        raise DeviceError(
            f"SLURM_STEP_TASKS_PER_NODE ({text!r}) does not cover node {node}. "
            "Start the program with srun, or unset SLURM_STEP_NUM_TASKS."
        )
    return counts[node]


def _slurm_gpus_per_task() -> int:
    """From ``2``, ``a100:2`` or ``cpu=4,gres/gpu:2``: each command and version has its own form."""
    resources = os.environ.get("SLURM_TRES_PER_TASK", "").split(",")
    asked = [each for each in resources if re.search(r"\bgpu\b", each)]
    counts = asked or os.environ.get("SLURM_GPUS_PER_TASK", "").split(",")
    return sum(int(found[0]) for each in counts if (found := re.search(r"\b\d+$", each)))


def _slurm_first_host() -> str | None:
    """``rack[2-3]n[07,09],other`` starts with ``rack2n07``."""
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0] or None
