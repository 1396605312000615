"""Measures Tremula beside its peers, and prints the results as Markdown."""

import argparse
import importlib.metadata
import platform
import tempfile
from pathlib import Path

import torch

from benchmarks import distributed, memory, output, scaling, speed
from benchmarks.sides import RECIPES
from benchmarks.workloads import WORKLOADS

_STUDIES = {"memory": memory.study, "distributed": distributed.study, "scaling": scaling.study}
_QUICK = ("mlp", "resnet", "bert", "onnx-resnet-1", "call")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = [*WORKLOADS, *_STUDIES]
    parser.add_argument("work", nargs="*", help=f"all by default, or some of: {', '.join(names)}")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=9, help="timings of each side (%(default)s)")
    parser.add_argument(
        "--side",
        action="append",
        choices=RECIPES,
        metavar="NAME",
        help="only this side, and the reference; may be repeated",
    )
    parser.add_argument("--quick", action="store_true", help="only check that results agree")
    parser.add_argument("--caches", type=Path, help="keep compiled code here; reruns are not cold")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this SVG or PNG file")
    args = parser.parse_args()
    if unknown := [name for name in args.work if name not in names]:
        parser.error(f"unknown work {', '.join(unknown)}: choose from {', '.join(names)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU that PyTorch can use")
    if args.device == "cuda" and not _STUDIES.keys().isdisjoint(args.work):
        parser.error(f"{', '.join(_STUDIES)} measure a CPU: leave out --device cuda")
    args.work = args.work or (
        _QUICK if args.quick else names if args.device == "cpu" else WORKLOADS
    )
    return args


def _sides(workload: str, args: argparse.Namespace) -> list[str]:
    sides = WORKLOADS[workload].sides
    if args.side:
        return [side for side in sides if side in args.side or side == sides[1]]
    if args.quick:  # Each side's code runs once, and none of the slow compilations.
        slow = ("Tremula, compiled", "eager, channels first", "JAX, one batch")
        peers = ("torch.compile",) if workload != "mlp" else ()
        return [side for side in sides if not side.startswith((*slow, *peers))]
    return list(sides)


def main() -> None:
    args, results = _arguments(), {}
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    machine = torch.cuda.get_device_name() if args.device == "cuda" else processor
    versions = (f"{n} {importlib.metadata.version(n)}" for n in ("torch", "jax", "onnxruntime"))
    print(f"{machine}, {torch.get_num_threads()} threads; {', '.join(versions)}\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        caches = (args.caches or Path(scratch)).absolute()
        for name in args.work:
            if name in _STUDIES:
                print(_STUDIES[name](caches / name, args.rounds), flush=True)
                continue
            sides, rounds = _sides(name, args), 0 if args.quick else args.rounds
            results[name] = speed.race(name, sides, args.device, rounds, caches, args.quick)
            if args.quick:
                print(f"{WORKLOADS[name].title}: {'; '.join(sides)} agree", flush=True)
            else:
                print(output.speed_table(name, results[name]), flush=True)
    if args.chart and results and not args.quick:
        output.chart(results, args.chart)


if __name__ == "__main__":
    main()
