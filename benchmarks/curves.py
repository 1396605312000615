"""Runs two real jobs with Tremula and with eager PyTorch, and draws their loss curves."""

import argparse
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks import output, processes
from benchmarks.jobs import Curve, Jobs

_TITLES = {"cifar10": "ResNet-18 on CIFAR-10", "smollm2": "Fine-tuning SmolLM2-135M"}
_STYLES = {
    "Tremula": {"color": "#2a7f62", "linewidth": 2.2},
    "eager PyTorch": {"color": "#c0504d", "linewidth": 1.0},
}
_POINTS = 40
"""Losses are averaged down to about this many, which keeps the picture small and readable."""

# BatchNorm in float32 on whole batches is eager PyTorch's best case. The application's own
# configuration, with micro-batches of 2 in half precision, would flatter us.
_CNN = (
    "--config=resnet18-cifar10 --precision=32.32 --no-enable-stochastic-rounding --norm-type=batch "
    "--gradient-accumulation=1 --lr=0.05 --warmup-epoch=0 --seed=0"
)

Curves = Mapping[str, Mapping[str, Curve]]


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.curves", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"both by default, or one of: {', '.join(_TITLES)}")
    parser.add_argument("--chart", type=Path, default="curves.svg", help="(%(default)s)")
    parser.add_argument("--json", type=Path, help="also write every step's loss and time here")
    parser.add_argument(
        "--data-dir", default=os.environ.get("TREMULA_DATA"), help="holds cifar10/ ($TREMULA_DATA)"
    )
    parser.add_argument(
        "--cnn-steps", type=int, default=150, help="part of an epoch, or whole ones (%(default)s)"
    )
    parser.add_argument("--batch", type=int, default=128, help="images in a step (%(default)s)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="(%(default)s)")
    parser.add_argument("--steps", type=int, default=16, help="of fine-tuning (%(default)s)")
    args = parser.parse_args(words)
    args.jobs = args.jobs or list(_TITLES)
    if unknown := [name for name in args.jobs if name not in _TITLES]:
        parser.error(f"unknown job {', '.join(unknown)}: choose from {', '.join(_TITLES)}")
    if "cifar10" in args.jobs and not args.data_dir:
        parser.error("cifar10 needs --data-dir: examples/cnn/README.md says what it holds")
    if min(args.cnn_steps, args.steps, args.batch) < 1:
        parser.error("--cnn-steps, --steps and --batch must be at least 1")
    if not all(path.parent.is_dir() for path in (args.chart, args.json) if path):
        parser.error("the folders of --chart and --json must exist")
    return args


def _run(job: str, args: argparse.Namespace, eager: bool) -> Curve:
    with processes.Remote({"CUDA_VISIBLE_DEVICES": ""}, Jobs) as jobs:
        if job == "smollm2":
            return jobs.ask(job, [f"--model={args.model}"], eager, args.steps)
        flags = [*_CNN.split(), f"--micro-batch-size={args.batch}", f"--data-dir={args.data_dir}"]
        return jobs.ask(job, flags, eager, args.cnn_steps)


def _averaged(values: Sequence[float]) -> list[float]:
    return [part.mean() for part in np.array_split(values, min(len(values), _POINTS))]


def draw(curves: Curves, path: Path) -> None:
    """A row for each job: the loss by step, where the two should agree, and by the clock."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.6 * len(curves)), layout="constrained")
    rows = figure.subplots(len(curves), 2, sharey="row", squeeze=False)
    for (by_step, by_time), (job, sides) in zip(rows, curves.items(), strict=True):
        for side, curve in sides.items():
            losses, label = _averaged(curve.losses), f"{side}, {curve.seconds[-1]:.0f} s"
            by_step.plot(_averaged(curve.steps), losses, **_STYLES[side])
            by_time.plot(_averaged(curve.seconds), losses, label=label, **_STYLES[side])
        by_step.set_title(_TITLES[job], loc="left", weight="bold", fontsize=10)
        by_step.set(xlabel="step", ylabel="training loss")
        by_step.xaxis.get_major_locator().set_params(integer=True)
        by_time.set(xlabel="seconds", xlim=(0, None))
        by_time.legend(frameon=False)
        for axes in (by_step, by_time):
            axes.spines[["right", "top"]].set_visible(False)
    output.save(figure, path)


def table(curves: Curves) -> str:
    heads = ("job", "side", "steps", "seconds", "ms a step", "first loss", "last", "test accuracy")
    rows = [
        (
            *(_TITLES[job], side, curve.steps[-1], f"{curve.seconds[-1]:.0f}"),
            output.milliseconds(np.median(np.diff(curve.seconds, prepend=0))),
            *(f"{curve.losses[0]:.4f}", f"{_averaged(curve.losses)[-1]:.4f}"),
            "" if curve.accuracy is None else f"{curve.accuracy:.1f}%",
        )
        for job, sides in curves.items()
        for side, curve in sides.items()
    ]
    return output.table("Two real jobs", heads, rows)


def main(words: Sequence[str] | None = None) -> None:
    args, failures = _arguments(words), []
    curves: dict[str, dict[str, Curve]] = {}
    for job in args.jobs:
        for side in _STYLES:
            try:
                curve = _run(job, args, eager=side != "Tremula")
            except processes.Failure as failure:
                failures.append(f"{job}, {side}: {failure}")
                continue
            curves.setdefault(job, {})[side] = curve
            draw(curves, args.chart)
            if args.json:
                args.json.write_text(json.dumps(curves, default=dataclasses.asdict))
    print(f"{output.machine()}\n\n{table(curves)}")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
