"""Times a few steps of one workload in this process, and prints where the time goes."""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from benchmarks.output import milliseconds
from benchmarks.sides import RECIPES
from benchmarks.workloads import WORKLOADS
from benchmarks.zoo import ZOO

_WORK = WORKLOADS | ZOO


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.profile", description=__doc__)
    parser.add_argument("workload", choices=_WORK)
    parser.add_argument("--batch", type=int, help="samples in a micro-batch")
    parser.add_argument("--layers", type=int, help="of a transformer or a recurrent model")
    parser.add_argument("--vocabulary", type=int, help="rows of the embedding table")
    parser.add_argument("--eager", action="store_true", help="eager PyTorch, instead of Tremula")
    parser.add_argument("--both", action="store_true", help="Tremula and eager PyTorch, in turn")
    parser.add_argument("--steps", type=int, default=2, help="timed steps (%(default)s)")
    parser.add_argument("--shapes", action="store_true", help="a line for each operator and shape")
    parser.add_argument("--top", type=int, default=25, help="lines to print (%(default)s)")
    args = parser.parse_args(words)
    given = {name: getattr(args, name) for name in ("layers", "vocabulary")}
    args.sizes = {name: size for name, size in given.items() if size is not None}
    if unknown := args.sizes.keys() - _WORK[args.workload].sizes.keys():
        parser.error(f"{args.workload} has no --{unknown.pop()}")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def by_operator(call: Callable[[], object], top: int, shapes: bool = False) -> str:
    """Each operator's own time in one call, without that of the operators that it calls."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler logs each start and stop.
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=shapes) as profiler:
        total = seconds_of(call)
    rows = []
    for event in profiler.key_averages(group_by_input_shape=shapes):
        operands = [shape for shape in event.input_shapes if shape] if shapes else ""
        rows.append((event.self_cpu_time_total / 1e6, event.count, f"{event.key} {operands}"))
    rows.append((total - sum(row[0] for row in rows), 1, "(outside any operator)"))
    lines = (
        f"{seconds * 1e3:9.1f} {seconds / total:6.1%} {count:6} {name}".rstrip()
        for seconds, count, name in sorted(rows, reverse=True)[:top]
    )
    return "\n".join([f"{'ms':>9} {'share':>6} {'calls':>6} operator", *lines])


def main(words: Sequence[str] | None = None) -> None:
    args = _arguments(words)
    os.environ["TREMULA_BACKEND"] = "direct"
    workload = _WORK[args.workload].resized(**args.sizes)
    workload = replace(workload, micro_batch=args.batch or workload.micro_batch)
    ours, peer = workload.sides[:2] if workload.sides[1] != "eager" else ("Tremula", "eager")
    calls = {}
    for side in (ours, peer) if args.both else (peer,) if args.eager else (ours,):
        start = RECIPES[side].prepare(workload, "cpu")
        calls[side] = start().call
        print(f"{side}: the first call took {seconds_of(calls[side]):.1f} s", flush=True)
    rounds = [[seconds_of(call) for call in calls.values()] for _ in range(args.steps)]
    medians = dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    for side, call in calls.items():
        print(f"\n{side}: {milliseconds(medians[side])} ms a call", flush=True)
        if args.top:
            print(by_operator(call, args.top, args.shapes))
    if args.both:
        print(f"\n{peer} over {ours}: {medians[peer] / medians[ours]:.2f}x")


if __name__ == "__main__":
    main()
