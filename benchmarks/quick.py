"""Checks that the sides agree, on work that is shrunken to take seconds."""

import os
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks import agreement, output
from benchmarks.sides import RECIPES
from benchmarks.speed import Race, Settings
from benchmarks.workload import Workload
from benchmarks.workloads import REAL, WORKLOADS

NAMES = ("mlp", "resnet", "bert", "onnx-resnet-1", "call", *REAL)
_RACED = "mlp"
"""Takes the whole path of a measurement, with its processes. The rest share this process."""
_LEFT_OUT = ("Tremula, compiled", "torch.compile", "eager, channels first", "JAX, one batch")


def shrunken(name: str) -> Workload:
    workload = WORKLOADS[name]
    if workload.accumulation > 1:  # N pipelined stages need 2N - 1 micro-batches.
        sample = (16,) if len(workload.sample) == 1 else workload.sample
        return replace(workload, sample=sample, accumulation=2 * workload.stages)
    if name not in REAL:
        return workload
    workload = workload.resized(layers=1, vocabulary=1000, image_size=64)
    sample = (3, 64, 64) if len(workload.sample) == 3 else (24, *workload.sample[1:])
    return replace(workload, sample=sample, micro_batch=4, distinct_batches=1)


def _agreeing(workload: Workload, device: str) -> list[str]:
    checked = []
    for name, form in agreement.variants(workload).items():
        reference = agreement.reference(form, device)
        sides = workload.sides if name == "as timed" else ["Tremula"]
        for side in (side for side in sides if side != "eager" and not side.startswith(_LEFT_OUT)):
            result = agreement.first_result(form, side, device)
            error = agreement.check(form, result, reference, RECIPES[side].slack)
            checked.append(f"{side}, {name} ({error:.0e})")
    return checked


def check(name: str, device: str, caches: Path, report: output.Report) -> None:
    if name == _RACED:
        workload = replace(WORKLOADS[name], iterations=20)
        race = Race(name, workload, Settings(caches, True, device, rounds=1))
        sides = [side for side in WORKLOADS[name].sides if side != "Tremula, compiled"]
        failures = [f"{m.side}: {m.failure}" for m in race.run(sides) if m.failure]
        note = "\n".join(failures) or f"agrees: {'; '.join(sides)}"
        return report.add_note(name, note, failed=bool(failures))
    environment = {"TREMULA_BACKEND": "direct"}
    if device == "cpu":
        environment |= {"TREMULA_DEVICE": "cpu", "JAX_PLATFORMS": "cpu"}
    try:
        with mock.patch.dict(os.environ, environment):
            report.add_note(name, f"agrees: {'; '.join(_agreeing(shrunken(name), device))}")
    except Exception:
        report.add_note(name, traceback.format_exc(), failed=True)
