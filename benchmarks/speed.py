"""Races the sides of a workload, in interleaved rounds, and checks that they agree."""

import contextlib
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from benchmarks import processes
from benchmarks.processes import Remote
from benchmarks.sides import RECIPES
from benchmarks.workloads import WORKLOADS

_HALF_TOLERANCE = 0.5
"""Two updates of a half-precision weight are not far above its rounding noise."""
_SETTLE_SECONDS = 0.1
"""Thread pools spin for a while after their work, and would slow the next side."""


@dataclass
class Measurement:
    side: str
    cold: float = 0.0
    """Seconds from a model and its data to the end of the first call, with empty caches."""
    warm: float | None = None
    """The same in a new process, with the caches that the first one left."""
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    error: float = 0.0
    """The result's distance from the reference's, over the reference's norm."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


class Contender:
    """One side of one workload, in its own process."""

    def __init__(self, workload: str, side: str, device: str) -> None:
        self._repeats, self._device = WORKLOADS[workload].repeats, device
        self._start = RECIPES[side].prepare(WORKLOADS[workload], device)

    def first_call(self) -> float:
        start = time.perf_counter()
        self._side = self._start()
        self._side.call()
        return time.perf_counter() - start

    def result(self) -> np.ndarray:
        """After a second call, so that the optimiser's state counts too."""
        self._side.call()
        return self._side.result()

    def warm_up(self) -> None:
        processes.reset_peak()
        self.timed()

    def timed(self) -> float:
        start, call = time.perf_counter(), self._side.call
        for _ in range(self._repeats):
            call()
        return (time.perf_counter() - start) / self._repeats

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated() if self._device == "cuda" else processes.peak()


def race(
    workload: str, sides: Sequence[str], device: str, rounds: int, caches: Path, quick: bool
) -> list[Measurement]:
    def start(side: str) -> Remote:
        environment = processes.cache_environment(caches / workload / re.sub(r"\W+", "-", side))
        backend = "auto" if side == "Tremula" else "inductor"
        environment["TREMULA_BACKEND"] = "direct" if quick else backend
        if device == "cpu":
            environment |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        else:
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        return Remote(environment, Contender, workload, side, device)

    measurements = {side: Measurement(side) for side in sides}
    with contextlib.ExitStack() as stack:
        contenders, results = {}, {}
        for side, measurement in measurements.items():
            contender = stack.enter_context(start(side))
            measurement.cold = contender.ask("first_call")
            results[side] = contender.ask("result")
            contender.ask("warm_up")
            contenders[side] = contender
            if RECIPES[side].compiles and not quick:
                with start(side) as second:
                    measurement.warm = second.ask("first_call")
        for _ in range(rounds):
            for side, contender in contenders.items():
                time.sleep(_SETTLE_SECONDS)
                measurements[side].seconds.append(contender.ask("timed"))
        for side, contender in contenders.items():
            measurements[side].peak_bytes = contender.ask("peak")
    reference = results[WORKLOADS[workload].sides[1]]
    for side, result in results.items():
        error = float(np.linalg.norm(result - reference) / np.linalg.norm(reference))
        limit = _HALF_TOLERANCE if "16.16" in side else WORKLOADS[workload].tolerance
        if not error <= limit:
            raise SystemExit(f"{workload}: the result of {side} is off by {error:.2g}.")
        measurements[side].error = error
    return list(measurements.values())
