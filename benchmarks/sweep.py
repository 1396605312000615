"""Trains many small models with Tremula and with eager PyTorch, to find where we lose or differ."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import agreement, output, processes, profile
from benchmarks.sides import RECIPES
from benchmarks.zoo import ZOO

_HEADS = ("model", "data", "Tremula, ms", "eager, ms", "times eager", "first call, s", "error")


@dataclass(frozen=True)
class Row:
    ours: float
    eager: float
    first_call: float
    verdict: float | str
    """The median gradient's error, or how the results disagree."""
    profiles: str


class _Runner:
    """Lives in another process, so that a crash costs one row."""

    def measure(self, name: str, rounds: int, top: int) -> Row:
        workload, sides, results, first_call = ZOO[name], {}, {}, {}
        for side in ("Tremula", "eager"):
            start = RECIPES[side].prepare(workload, "cpu")
            began = time.perf_counter()
            sides[side] = start()
            loss = sides[side].call()
            first_call[side] = time.perf_counter() - began
            results[side] = sides[side].result(loss)
        times = [[profile.seconds_of(side.call) for side in sides.values()] for _ in range(rounds)]
        ours, eager = map(statistics.median, zip(*times, strict=True))
        reference = agreement.Reference(agreement.in_float64(workload, "cpu"), results["eager"])
        try:
            verdict: float | str = agreement.check(workload, results["Tremula"], reference)
        except agreement.Disagreement as disagreement:
            verdict = str(disagreement)
        shown = sides.items() if top else ()
        profiles = (
            f"{name}, {key}\n{profile.by_operator(side.call, top)}\n\n" for key, side in shown
        )
        return Row(ours, eager, first_call["Tremula"], verdict, "".join(profiles))


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"all by default, or some of: {', '.join(ZOO)}")
    parser.add_argument("--compiled", action="store_true", help="takes a minute or two a model")
    parser.add_argument("--rounds", type=int, default=3, help="timings of each side (%(default)s)")
    parser.add_argument("--top", type=int, default=0, help="list this many operators of each side")
    args = parser.parse_args(words)
    if unknown := [name for name in args.models if name not in ZOO]:
        parser.error(f"unknown models {', '.join(unknown)}: choose from {', '.join(ZOO)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main(words: Sequence[str] | None = None) -> None:
    args, failures, profiles, ratios = _arguments(words), {}, "", []
    backend = "inductor" if args.compiled else "direct"
    environment = {"TREMULA_BACKEND": backend, "CUDA_VISIBLE_DEVICES": ""}
    print(f"{output.machine()}\n\n{output.table(f'Sweep, {backend} back end', _HEADS, [])}", end="")
    with contextlib.ExitStack() as stack:
        runner = None
        for name in args.models or ZOO:
            runner = runner or stack.enter_context(processes.Remote(environment, _Runner))
            try:
                row = runner.ask("measure", name, args.rounds, args.top)
            except processes.Failure as failure:
                failures[name], runner = str(failure), None
                print(f"| {name} | {ZOO[name].title} | | | | | FAILED |", flush=True)
                continue
            if isinstance(row.verdict, str):
                failures[name] = row.verdict
            ratios.append(row.eager / row.ours)
            profiles += row.profiles
            cells = (
                *(name, ZOO[name].title, *map(output.milliseconds, (row.ours, row.eager))),
                *(f"{ratios[-1]:.2f}x", f"{row.first_call:.1f}"),
                "DISAGREES" if name in failures else f"{row.verdict:.0e}",
            )
            print(f"| {' | '.join(cells)} |", flush=True)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean {mean:.2f}x, and worst {min(ratios):.2f}x.\n\n{profiles}", end="")
    if failures:
        raise SystemExit("\n".join(f"{name}: {failure}" for name, failure in failures.items()))


if __name__ == "__main__":
    main()
