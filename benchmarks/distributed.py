"""Two instances beside ``DistributedDataParallel`` on two processes."""

import contextlib
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import agreement, processes
from benchmarks.memory import instances
from benchmarks.output import milliseconds, spread, table
from benchmarks.sides.side import Changes, Result
from benchmarks.workload import MOMENTUM
from benchmarks.workloads import WORKLOADS

_WORKLOAD = WORKLOADS["resnet"]
_SIDES = ("Tremula", "DDP", "DDP, one batch")


class Instance:
    def __init__(self, side: str) -> None:
        import popdist

        self._model, (x, labels) = _WORKLOAD.model(), _WORKLOAD.data()
        self._data = x, labels.roll(popdist.getInstanceIndex())
        self._changes = Changes(self._model)
        self._call = self._ours() if side == "Tremula" else self._peer(side == "DDP")

    def _ours(self) -> object:
        import popdist.poptorch
        import poptorch
        from benchmarks.sides.with_poptorch import make_optimizer

        options = popdist.poptorch.Options()
        options.Training.gradientAccumulation(_WORKLOAD.accumulation)
        options.Tremula.backend("inductor")
        return poptorch.trainingModel(self._model, options, make_optimizer(_WORKLOAD, self._model))

    def _peer(self, as_written: bool) -> object:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(
            self._model.to(memory_format=torch.channels_last), gradient_as_bucket_view=True
        )
        optimizer = torch.optim.SGD(model.parameters(), _WORKLOAD.rate, MOMENTUM, fused=True)
        count = _WORKLOAD.accumulation if as_written else 1

        def call(x: torch.Tensor, labels: torch.Tensor) -> None:
            optimizer.zero_grad()
            for index, batch in enumerate(zip(x.chunk(count), labels.chunk(count), strict=True)):
                with model.no_sync() if index < count - 1 else contextlib.nullcontext():
                    (model(*batch) / count).backward()
            optimizer.step()

        return call

    def timed(self) -> float:
        start = time.perf_counter()
        self._call(*self._data)
        return time.perf_counter() - start

    def result(self) -> Result:
        self.timed()
        return {"change": self._changes.of_weights(self._model.state_dict())}


def _ask_all(group: list[processes.Remote], method: str) -> list:
    for instance in group:
        instance.send(method)
    return [instance.receive() for instance in group]


def study(caches: Path, rounds: int) -> str:
    environment = processes.cache_environment(caches)
    seconds: dict[str, list[float]] = {side: [] for side in _SIDES}
    with contextlib.ExitStack() as stack:
        groups = {side: instances(stack, 2, environment, Instance, side) for side in _SIDES}
        results = {side: _ask_all(group, "result")[0] for side, group in groups.items()}
        for group in groups.values():
            _ask_all(group, "timed")  # DDP rebuilds its buckets in its second step.
        for _ in range(rounds):
            for side, group in groups.items():
                seconds[side].append(max(_ask_all(group, "timed")))
    rows, ours = [], statistics.median(seconds["Tremula"])
    for side, times in seconds.items():
        agreement.check(_WORKLOAD, results[side], agreement.Reference(*[results["DDP"]] * 2))
        median = statistics.median(times)
        rows.append((side, milliseconds(median), spread(times), f"{median / ours:.2f}"))
    heads = ("side", "ms a call", "spread", "time over ours")
    return table(f"Two processes: {_WORKLOAD.title} in each", heads, rows)
