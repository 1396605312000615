"""How compile time and memory grow with iterations, accumulation and depth."""

import resource
import time
from pathlib import Path

import torch

import poptorch
from benchmarks import models, processes
from benchmarks.output import table
from benchmarks.processes import MB, Remote

_CASES = ((4, 100, 16), (4, 1000, 16), (4, 100, 160), (40, 100, 16))


class Probe:
    def measure(self, depth: int, iterations: int, accumulation: int) -> tuple[float, int, int]:
        model = models.mlp(8, *[256] * (depth - 1), 10)
        options = poptorch.Options().deviceIterations(iterations)
        options.Training.gradientAccumulation(accumulation)
        options.Tremula.backend("inductor")
        trainer = poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters()))
        rows = 2 * iterations * accumulation
        x, labels = torch.randn(rows, 8), torch.randint(10, (rows,))
        before, start = processes.reset_peak(), time.perf_counter()
        trainer.compile(x, labels)
        seconds = time.perf_counter() - start
        compiler = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        return seconds, processes.peak() - before, compiler


def study(caches: Path, rounds: int) -> str:
    rows = []
    for number, case in enumerate(_CASES):
        environment = processes.cache_environment(caches / str(number))
        with Remote(environment | {"CUDA_VISIBLE_DEVICES": ""}, Probe) as probe:
            seconds, *sizes = probe.ask("measure", *case)
        rows.append((*case, f"{seconds:.0f}", *(f"{size / MB:.0f}" for size in sizes)))
    heads = ("layers", "iterations", "accumulation", "seconds", "adds, MB", "C++ compiler, MB")
    return table("Compiling an MLP of width 256 with AdamW, cold", heads, rows)
