"""Measures Tremula beside its peers, and prints the results as Markdown.

See also the commands benchmarks.sweep, benchmarks.curves and benchmarks.profile.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import (
    agreement,
    distributed,
    frameworks,
    memory,
    output,
    popxl_bert,
    processes,
    quick,
    scaling,
    start,
)
from benchmarks.sides import RECIPES
from benchmarks.speed import Race, Settings
from benchmarks.workloads import ONNX, REAL, SMALL, WORKLOADS

_STUDIES: dict[str, Callable[..., str]] = {
    "memory": memory.study,
    "distributed": distributed.study,
    "scaling": scaling.study,
    "start": start.study,
    "frameworks": frameworks.study,
    "popxl": popxl_bert.study,
}
_GROUPS = {"real": REAL, "small": SMALL, "onnx": ONNX}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = [*_GROUPS, *WORKLOADS, *_STUDIES]
    parser.add_argument("work", nargs="*", help=f"all by default, or some of: {', '.join(names)}")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each side (%(default)s)")
    parser.add_argument(
        "--side",
        action="append",
        choices=RECIPES,
        metavar="NAME",
        help="only this; may be repeated",
    )
    parser.add_argument(
        "--compiled",
        action="store_true",
        help="add Tremula's compiled back end to the real sizes, where it compiles for minutes",
    )
    parser.add_argument("--quick", action="store_true", help="only check that shrunken work agrees")
    parser.add_argument(
        "--caches", type=Path, help="keep and reuse compiled code here; first calls are not timed"
    )
    parser.add_argument("--prepare", action="store_true", help="only fill --caches")
    parser.add_argument(
        "--results", type=Path, help="write results.md and results.json in this folder as they come"
    )
    parser.add_argument("--chart", type=Path, help="draw the ratios in this SVG or PNG file")
    parser.add_argument("--examples", type=Path, help="a clone of graphcore/examples, for popxl")
    args = parser.parse_args()
    if args.examples and not (args.examples / popxl_bert.FOLDER).is_dir():
        parser.error(f"--examples has no {popxl_bert.FOLDER}: it is no clone of graphcore/examples")
    if unknown := [name for name in args.work if name not in names]:
        parser.error(f"unknown work {', '.join(unknown)}: choose from {', '.join(names)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.prepare and not args.caches:
        parser.error("--prepare needs --caches")
    if args.quick and (args.side or args.compiled or args.prepare or args.results or args.chart):
        parser.error("--quick takes only names of work, --device and --caches")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU that PyTorch can use")
    studies = args.device == "cpu" and not args.quick and not args.prepare
    if not studies and not _STUDIES.keys().isdisjoint(args.work):
        parser.error(f"{', '.join(_STUDIES)} take none of --device cuda, --quick and --prepare")
    everything = quick.NAMES if args.quick else [*WORKLOADS, *(_STUDIES if studies else ())]
    args.work = [name for word in args.work or everything for name in _GROUPS.get(word, [word])]
    return args


def _sides(name: str, args: argparse.Namespace) -> list[str]:
    sides = list(WORKLOADS[name].sides)
    if name in REAL and (args.compiled or "Tremula, compiled" in (args.side or ())):
        sides.insert(1, "Tremula, compiled")
    return [side for side in sides if not args.side or side in args.side]


def _measure(name: str, args: argparse.Namespace, caches: Path, report: output.Report) -> None:
    if name == "popxl" and not args.examples:
        return report.add_note(name, "skipped, because --examples does not give Graphcore's BERT")
    if name in _STUDIES:
        given = [args.examples.absolute()] if name == "popxl" else []
        # The studies of compile times need empty caches.
        with tempfile.TemporaryDirectory() as empty:
            folder = Path(empty) if name in ("scaling", "start") else caches / name
            return report.add_text(name, _STUDIES[name](folder, args.rounds, *given))
    if obstacle := WORKLOADS[name].obstacle(args.device):
        return report.add_note(name, f"skipped, because {obstacle}")
    if not (sides := _sides(name, args)):
        return report.add_note(name, "skipped, because it has none of those sides")
    race = Race(
        name, WORKLOADS[name], Settings(caches, bool(args.caches), args.device, args.rounds)
    )
    if not args.prepare:
        return report.add_race(name, race.run(sides))
    failures = [f"{m.side}: {m.failure}" for m in race.prepare(sides) if m.failure]
    report.add_note(name, "\n".join(failures) or "prepared", failed=bool(failures))


def main() -> None:
    args = _arguments()
    report = output.Report(args.device, args.results)
    with tempfile.TemporaryDirectory() as scratch:
        caches = (args.caches or Path(scratch)).absolute()
        for name in args.work:
            began = time.perf_counter()
            try:
                if args.quick:
                    quick.check(name, args.device, caches, report)
                else:
                    _measure(name, args, caches, report)
            except (processes.Failure, agreement.Disagreement) as failure:
                report.add_note(name, str(failure), failed=True)
            print(f"({name} took {time.perf_counter() - began:.0f} s)", file=sys.stderr, flush=True)
    print(output.summary(report.races))
    if args.chart and report.races:
        output.chart(report.races, args.chart)
    if report.failed:
        raise SystemExit(f"Failed: {', '.join(report.failed)}")


if __name__ == "__main__":
    main()
