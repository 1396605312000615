"""What the options that save memory really save, as measured resident memory."""

import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import poptorch
from benchmarks import models, processes
from benchmarks.output import table
from benchmarks.processes import MB, Remote
from tremula import collectives

_ONE_FOR_EACH_REPLICA = (
    poptorch.CommGroupType.NoGrouping,
    0,
    poptorch.VariableRetrievalMode.OnePerGroup,
)


@dataclass(frozen=True)
class Case:
    width: int
    depth: int
    micro_batch: int
    accumulation: int = 1
    stages: int = 1
    recompute: bool = False
    off_chip: bool = False
    sharded: bool = False
    instances: int = 1
    tensor_parallel: bool = False
    budget_mb: int | None = None
    """Micro-batches are fused only if this is set."""


class SplitLayers(torch.nn.Module):
    """Two layers, whose hidden features are divided among the replicas."""

    def __init__(self, width: int, replicas: int) -> None:
        super().__init__()
        self.up = torch.nn.Parameter(torch.randn(replicas, width, width // replicas) / width**0.5)
        self.down = torch.nn.Parameter(torch.randn(replicas, width // replicas, width) / width**0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return collectives.all_reduce((x @ self.up).relu() @ self.down).relu()


class Probe:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._trainer(replace(case, width=128, micro_batch=1))()  # Loads the libraries' code.

    def _trainer(self, case: Case) -> Callable[[], object]:
        import popdist.poptorch

        model = models.mlp(*[case.width] * (case.depth + 1))
        if case.tensor_parallel:
            pairs = (SplitLayers(case.width, case.instances) for _ in range(case.depth // 2))
            model = models.Classifier(torch.nn.Sequential(*pairs))
        for stage in range(1, case.stages):
            poptorch.BeginBlock(model.network[2 * stage * case.depth // case.stages], ipu_id=stage)
        options = popdist.poptorch.Options()
        options.Training.gradientAccumulation(case.accumulation)
        options.Tremula.backend("direct").mergeStages(False)
        if case.budget_mb:
            options.Tremula.fusionBudgetMB(case.budget_mb)
        else:
            options.Tremula.maxFusion(1)
        options.Popart.set("autoRecomputation", int(case.recompute))
        location = poptorch.TensorLocationSettings().useOnChipStorage(not case.off_chip)
        options.TensorLocations.setOptimizerLocation(
            location.useReplicatedTensorSharding(case.sharded)
        )
        trainer = poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters()))
        if case.tensor_parallel:
            trainer.per_replica_params |= dict.fromkeys(model.state_dict(), _ONE_FOR_EACH_REPLICA)
        rows = case.accumulation * case.micro_batch
        x, labels = torch.randn(rows, case.width), torch.randint(10, (rows,))
        self._model_and_data = processes.resident()
        return lambda: trainer(x, labels)

    def measure(self) -> tuple[int, int]:
        """The bytes that the executable keeps between calls, and at its peak."""
        call = self._trainer(self._case)
        call()
        between = processes.reset_peak()
        call()
        return between - self._model_and_data, processes.peak() - self._model_and_data


def instances(
    stack: contextlib.ExitStack, count: int, environment: dict[str, str], *served: object
) -> list[Remote]:
    """Processes that find each other on this machine, as they do under ``torchrun``."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = environment | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1)),
        "CUDA_VISIBLE_DEVICES": "",
    }
    ranks = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count))
    return [stack.enter_context(Remote(shared | rank, *served)) for rank in ranks]


def measure(case: Case, caches: Path) -> tuple[int, int]:
    """The largest over the instances."""
    # With a fixed threshold, malloc gives a tensor's memory back as soon as it is freed.
    environment = processes.cache_environment(caches) | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    with contextlib.ExitStack() as stack:
        probes = instances(stack, case.instances, environment, Probe, case)
        for probe in probes:
            probe.send("measure")
        kept, peaks = zip(*(probe.receive() for probe in probes), strict=True)
    return max(kept), max(peaks)


_WIDE = Case(width=2048, depth=8, micro_batch=8)
_DEEP = Case(width=128, depth=64, micro_batch=8192)
_PIPELINE = Case(width=128, depth=16, micro_batch=4096, stages=4)
_FUSED = Case(width=128, depth=16, micro_batch=256, budget_mb=40)
_CASES = {
    "128 MB of weights, 256 MB of AdamW state": _WIDE,
    "the same, state sharded over 2 processes": replace(_WIDE, sharded=True, instances=2),
    "the same, state sharded over 4 processes": replace(_WIDE, sharded=True, instances=4),
    "the same, tensor parallel over 4 processes": replace(_WIDE, tensor_parallel=True, instances=4),
    "the same, state off chip": replace(_WIDE, off_chip=True),
    "64 layers, batch 8,192": _DEEP,
    "the same, with recomputation": replace(_DEEP, recompute=True),
    "4 pipelined stages, accumulation 8": replace(_PIPELINE, accumulation=8),
    "the same, accumulation 80": replace(_PIPELINE, accumulation=80),
    "fusion budget of 40 MB, accumulation 16": replace(_FUSED, accumulation=16),
    "the same, accumulation 160": replace(_FUSED, accumulation=160),
}


def study(caches: Path, rounds: int) -> str:
    rows = [
        (title, *(f"{size / MB:.0f}" for size in measure(case, caches)))
        for title, case in _CASES.items()
    ]
    return table("Memory of each process", ("MLP", "between calls, MB", "peak, MB"), rows)
