"""Races the sides of a workload, in interleaved rounds, and checks that they agree."""

import contextlib
import importlib
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks import agreement, processes
from benchmarks.processes import Remote
from benchmarks.sides import RECIPES
from benchmarks.sides.side import Result
from benchmarks.workload import Workload

_SETTLE_SECONDS = 0.1
"""Thread pools spin for a while after their work, and would slow the next side."""
_LONG_SECONDS = 1.0
"""A call that takes longer is warmed up by the first. Other work has an untimed round too."""


@dataclass(frozen=True)
class Settings:
    caches: Path
    reuse: bool
    """The caches may be full, so first calls are not timed, and two sides may start at once."""
    device: str = "cpu"
    rounds: int = 5


@dataclass
class Measurement:
    side: str
    cold: float | None = None
    """Seconds from a model and its data to the end of the first call, with empty caches."""
    warm: float | None = None
    """The same in a new process, with the caches that the first one left."""
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    floor_bytes: int = 0
    """What must stay between calls: libraries, data, weights and the optimiser's state."""
    errors: dict[str, float] = field(default_factory=dict)
    """The median gradient's distance from float64's, for each form that was checked."""
    failure: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


class Contender:
    """One side of one workload, in its own process."""

    def __init__(self, workload: Workload, side: str, device: str) -> None:
        self._repeats, self._device = workload.repeats, device
        self._start = RECIPES[side].prepare(workload, device)
        start = time.perf_counter()
        if side.startswith(
            "Tremula"
        ):  # Tracing loads this. It is a library, and no part of a step.
            importlib.import_module("torch._dynamo")
        self._import_seconds = time.perf_counter() - start
        self._loaded = self._held()

    def _held(self) -> int:
        return torch.cuda.memory_allocated() if self._device == "cuda" else processes.resident()

    def first_call(self) -> tuple[float, Result]:
        start = time.perf_counter() - self._import_seconds
        self._side = self._start()
        returned = self._side.call()
        return time.perf_counter() - start, self._side.result(returned)

    def floor(self) -> int:
        """Also starts a new peak, so that compiling and checking are no part of it."""
        processes.reset_peak()
        if self._device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        if self._side.state_bytes is None:
            return self._held()
        return min(self._held(), self._loaded + self._side.state_bytes())

    def timed(self) -> float:
        start, call = time.perf_counter(), self._side.call
        for _ in range(self._repeats):
            call()
        return (time.perf_counter() - start) / self._repeats

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated() if self._device == "cuda" else processes.peak()

    def instead(self, workload: Workload, side: str) -> Result:
        """Ends the timed work, and gives the result of another."""
        self._side = self._start = None
        return agreement.first_result(workload, side, self._device)


class _Judge:
    def references(
        self, workload: Workload, device: str, folder: Path
    ) -> dict[str, agreement.Reference]:
        forms = agreement.variants(workload).items()
        return {name: agreement.reference(form, device, folder) for name, form in forms}


class Race:
    def __init__(self, name: str, workload: Workload, settings: Settings) -> None:
        self._name, self._workload, self._settings = name, workload, settings

    def _environment(self, side: str) -> dict[str, str]:
        settings = self._settings
        # A folder for each side: by default, Tremula would take up another side's compiled code.
        folder = settings.caches if settings.reuse else settings.caches / self._name
        environment = processes.cache_environment(folder / re.sub(r"\W+", "-", side))
        as_installed = side == "Tremula" or "ONNX Runtime" in self._workload.sides
        environment["TREMULA_BACKEND"] = "auto" if as_installed else "inductor"
        if settings.device == "cpu":
            return environment | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        return environment | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def _contender(self, side: str) -> Remote:
        device = self._settings.device
        return Remote(self._environment(side), Contender, self._workload, side, device)

    def _references(self) -> dict[str, agreement.Reference]:
        device, folder = self._settings.device, self._settings.caches / "references"
        forms = agreement.variants(self._workload)
        kept = {name: agreement.kept(form, device, folder) for name, form in forms.items()}
        if all(kept.values()):
            return kept
        with Remote(self._environment("eager"), _Judge) as judge:
            return judge.ask("references", self._workload, device, folder)

    def prepare(self, sides: Sequence[str]) -> list[Measurement]:
        """Only fills the caches."""
        self._references()
        measurements = [Measurement(side) for side in sides if RECIPES[side].compiles]
        for measurement in measurements:
            with _recorded(measurement), self._contender(measurement.side) as contender:
                contender.ask("first_call")
        return measurements

    def run(self, sides: Sequence[str]) -> list[Measurement]:
        references, measurements = self._references(), [Measurement(side) for side in sides]
        forms, running = agreement.variants(self._workload), {}

        def check(measurement: Measurement, form: str, result: Result) -> None:
            slack = RECIPES[measurement.side].slack
            with _recorded(measurement):
                error = agreement.check(forms[form], result, references[form], slack)
                measurement.errors[form] = error

        def start(measurement: Measurement) -> None:
            side = measurement.side
            with _recorded(measurement):
                contender = stack.enter_context(self._contender(side))
                seconds, result = contender.ask("first_call")
                measurement.floor_bytes = contender.ask("floor")
                running[side] = contender
                if "as timed" in forms:
                    check(measurement, "as timed", result)
                if not self._settings.reuse:
                    measurement.cold = seconds
                    if RECIPES[side].compiles:
                        with self._contender(side) as second:
                            measurement.warm = second.ask("first_call")[0]

        with contextlib.ExitStack() as stack:
            with ThreadPoolExecutor(2 if self._settings.reuse else 1) as pool:
                list(pool.map(start, sorted(measurements, key=_starts_quickly)))
            self._time([(m, running[m.side]) for m in measurements if m.side in running])
            for measurement in measurements:
                # The other forms are for our own kernels, and would take minutes to compile.
                if measurement.side == "Tremula" and measurement.seconds:
                    with _recorded(measurement):
                        for form in (form for form in forms if form != "as timed"):
                            result = running["Tremula"].ask("instead", forms[form], "Tremula")
                            check(measurement, form, result)
                elif measurement.side == "eager":
                    for form in forms.keys() - {"as timed"}:
                        check(measurement, form, references[form].eager)
        return measurements

    def _time(self, running: list[tuple[Measurement, Remote]]) -> None:
        def one_round() -> None:
            for measurement, contender in list(running):
                time.sleep(_SETTLE_SECONDS)
                try:
                    measurement.seconds.append(contender.ask("timed"))
                    measurement.peak_bytes = contender.ask("peak")
                except processes.Failure as failure:
                    measurement.failure, measurement.seconds = str(failure), []
                    running.remove((measurement, contender))

        one_round()
        counts = all(measurement.median > _LONG_SECONDS for measurement, _ in running)
        if not counts:
            for measurement, _ in running:
                measurement.seconds.clear()
        for _ in range(self._settings.rounds - counts):
            one_round()


def _starts_quickly(measurement: Measurement) -> bool:
    return not RECIPES[measurement.side].compiles


@contextlib.contextmanager
def _recorded(measurement: Measurement) -> Iterator[None]:
    """One side's failure does not stop the others."""
    try:
        yield
    except (processes.Failure, agreement.Disagreement) as failure:
        measurement.failure = measurement.failure or str(failure)
