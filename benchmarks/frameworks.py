"""The examples for training frameworks, with and without the line that brings Tremula in."""

import contextlib
import importlib
import io
import itertools
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import output, processes

_EXAMPLES = Path(__file__).parents[1] / "examples" / "frameworks"
SCRIPTS = {
    "Hugging Face Trainer": "with_trainer",
    "Accelerate": "with_accelerate",
    "Lightning": "with_lightning",
}
_STEPS_A_ROUND = 10


class Job:
    def run(
        self, script: str, compiled: bool, steps: int, size: tuple[int, ...] = ()
    ) -> tuple[list[float], float]:
        """The seconds that each step took, and the trained model's loss on one sequence."""
        sys.path.insert(0, str(_EXAMPLES))
        common, example = map(importlib.import_module, ("common", script))
        model, data = common.model(*size), common.data(steps)
        times = [time.perf_counter()]
        with (
            register_optimizer_step_post_hook(lambda *_: times.append(time.perf_counter())),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            example.train(model, data, compiled)
        assert len(times) == steps + 1
        with torch.no_grad():
            loss = model.cpu()(**torch.utils.data.default_collate(data[:1])).loss.item()
        return [after - before for before, after in itertools.pairwise(times)], loss


def study(folder: Path, rounds: int) -> str:
    def run(script: str, compiled: bool, steps: int) -> tuple[list[float], float]:
        with processes.Remote(processes.cache_environment(folder), Job) as job:
            return job.ask("run", script, compiled, steps)

    steps, rows = rounds * _STEPS_A_ROUND, []
    run("with_accelerate", True, 1)  # Builds the kernels, which happens once on a machine.
    for name, script in SCRIPTS.items():
        (stock, stock_loss), (ours, loss) = (run(script, side, steps) for side in (False, True))
        medians = [statistics.median(seconds) for seconds in (stock, ours)]
        rows.append(
            (
                name,
                *map(output.milliseconds, medians),
                f"{medians[0] / medians[1]:.2f}x",
                f"{sum(stock):.1f} / {sum(ours):.1f}",
                f"{stock_loss:.4f} / {loss:.4f}",
            )
        )
    heads = ("framework", "stock, ms a step", "Tremula, ms", "speed-up", "all steps, s", "loss")
    return output.table(f"Frameworks: {steps} steps of a Llama with 3.5M weights", heads, rows)
