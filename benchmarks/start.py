"""How soon training starts, and what that does to whole jobs.

Each figure comes from a new process with empty caches. The clock starts when the model and the data
exist, so tracing and compiling count. The kernels are those that installing built, unless a column
says otherwise.
"""

import itertools
import shlex
import time
from bisect import bisect
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import processes, real_models
from benchmarks.output import table
from benchmarks.processes import Remote
from benchmarks.sides import RECIPES
from benchmarks.workload import Workload
from benchmarks.workloads import REAL
from tremula.toolchain import compiler

_SHORT_JOB = 5.0
"""In the seconds that eager PyTorch takes, as are the lengths of the jobs."""
_JOBS = {"resnet50": 60.0, "llama": 60.0, "bert-mlm": 10.0, "llama-lora": 10.0}


def _llama(layers: int) -> Workload:
    title, sizes = f"Llama of {layers} layers, 128 tokens", {"layers": layers, "vocabulary": 4096}
    return replace(REAL["llama"], title=title, sample=(128,), sizes=sizes)


def _narrow_llama(layers: int, vocabulary: int) -> real_models.OwnLoss:
    """So narrow that the step itself, and filling the optimiser's state, take little time."""
    import transformers

    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, num_hidden_layers=layers, use_cache=False, **sizes
    )
    return real_models.OwnLoss(transformers.LlamaForCausalLM(config))


def _lstm(steps: int) -> Workload:
    build = partial(real_models.recurrent, "LSTM", 32, 64, 1)
    return Workload(f"LSTM, {steps} steps, batch 8", build, (steps, 32), 8, optimizer="adamw")


_MOBILENET = Workload(
    "MobileNetV3-Large, 224x224, batch 8",
    partial(real_models.from_torchvision, "mobilenet_v3_large"),
    (3, 224, 224),
    micro_batch=8,
)


class Job:
    def run(self, workload: Workload, side: str, steps: int, seconds: float) -> list[float]:
        """The time at the end of each step: at least so many steps, and so many seconds."""
        make, ends = RECIPES[side].prepare(workload, "cpu"), []
        start = time.perf_counter()
        call = make().call
        while len(ends) < steps or ends[-1] < seconds:
            call()
            ends.append(time.perf_counter() - start)
        return ends


class _Timer:
    def __init__(self, caches: Path) -> None:
        self._folders = (caches / str(number) for number in itertools.count())

    def job(
        self, workload: Workload, side: str, steps: int = 1, seconds: float = 0, built: bool = True
    ) -> list[float]:
        """Unless they are ``built``, the job builds the kernels that it needs."""
        environment = processes.cache_environment(next(self._folders)) | {
            "TREMULA_BACKEND": "inductor" if RECIPES[side].compiles else "auto",
            "CUDA_VISIBLE_DEVICES": "",
        }
        if not built:  # The installed kernels serve only the command that built them.
            environment["CXX"] = shlex.join([*(compiler() or ["g++"]), "-DREBUILT"])
        with Remote(environment, Job) as job:
            return job.ask("run", workload, side, steps, seconds)


def _depth(timer: _Timer) -> str:
    rows, workloads = [], [replace(_llama(n), build=_narrow_llama) for n in (2, 24)]
    for side in ("Tremula", "Tremula, compiled"):
        (shallow,), (deep,) = (timer.job(workload, side) for workload in workloads)
        rows.append((side, f"{shallow:.1f}", f"{deep:.1f}", f"{deep / shallow:.2f}x"))
    title = "Seconds to the end of the first step of a Llama of width 192, by its depth"
    return table(title, ("side", "2 layers", "24 layers", "ratio"), rows)


def _first_steps(timer: _Timer) -> str:
    rows = []
    for workload in (_MOBILENET, _llama(4), _lstm(500), _lstm(2000)):
        ends = [*timer.job(workload, "Tremula"), *timer.job(workload, "Tremula", built=False)]
        ends += timer.job(workload, "eager")
        compiles = len(workload.sample) != 2  # torch.compile leaves a recurrent layer as it is.
        peer = f"{timer.job(workload, 'torch.compile')[0]:.1f}" if compiles else ""
        rows.append((workload.title, *(f"{end:.1f}" for end in ends), peer))
    heads = ("work", "Tremula", "Tremula, building its kernels", "eager", "torch.compile")
    return table("Seconds to the end of the first step", heads, rows)


def _jobs(timer: _Timer) -> str:
    rows = []
    for name, length in _JOBS.items():
        eager = timer.job(REAL[name], "eager", seconds=length)
        ours = timer.job(REAL[name], "Tremula", steps=len(eager))
        lags = list(itertools.accumulate((a - b for a, b in zip(ours, eager, strict=True)), max))
        for last in sorted({min(bisect(eager, _SHORT_JOB), len(eager) - 1), len(eager) - 1}):
            times = (f"{seconds[last]:.1f}" for seconds in (ours, eager, lags))
            rows.append((REAL[name].title, last + 1, *times, f"{eager[last] / ours[last]:.2f}x"))
    heads = ("work", "steps", "Tremula", "eager", "most behind", "speed")
    return table("Seconds for a whole job, with default settings", heads, rows)


def study(caches: Path, rounds: int) -> str:
    timer = _Timer(caches)
    return "\n".join(part(timer) for part in (_depth, _first_steps, _jobs))
