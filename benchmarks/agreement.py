"""Checks a side's first call, tensor by tensor, against eager PyTorch in float64.

Rounding alone moves some gradients a long way. A value within rounding of a ReLU's kink, or of a
pooling window's maximum, falls on the other side and changes its part of the gradient entirely, so
a rounding error of e in the forward pass becomes about the square root of e in the backward pass.
No fixed tolerance can both allow that and catch a wrong kernel. So each tensor may be a few times
as far from float64 as eager PyTorch's own is, and a model with kinks is checked a second time
without them.
"""

import pickle
import re
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.sides import RECIPES, with_torch
from benchmarks.sides.side import Result
from benchmarks.workload import Workload

_TIMES_EAGER = 10
_ROUNDING = 1e-4
"""Allowed besides, relative to a tensor's norm."""
_ONE_KINK = 2e-2
"""The same for the gradients of a model with kinks: eager PyTorch may by luck have crossed none."""
_SMALLEST_SCALE = 0.01
"""Of the median tensor's norm. Some gradients are zero but for rounding, such as a key bias's."""
_SMOOTH_BATCH = 4


class Disagreement(Exception):
    pass


@dataclass(frozen=True)
class Reference:
    exact: Result
    eager: Result
    """In the workload's own precision."""


def variants(workload: Workload) -> dict[str, Workload]:
    """The forms in which a workload is checked. Only the first is timed."""
    forms = {"as timed": workload}
    if workload.dropout:  # Each side draws other random numbers.
        forms = {"no dropout": replace(workload, calm=True)}
    if workload.kinks and workload.optimizer:
        batch = min(workload.micro_batch, _SMOOTH_BATCH)
        forms["no kinks"] = replace(workload, calm=True, smooth=True, micro_batch=batch)
    return forms


def first_result(workload: Workload, side: str, device: str) -> Result:
    started = RECIPES[side].prepare(workload, device)()
    return started.result(started.call())


def _file(workload: Workload, device: str, folder: Path) -> Path:
    traits = (workload.title, workload.sizes, workload.sample, workload.micro_batch, workload.rate)
    traits += (workload.iterations, workload.accumulation, workload.smooth)
    return folder / re.sub(r"\W+", "-", f"{traits} {device} {torch.__version__}")


def kept(workload: Workload, device: str, folder: Path) -> Reference | None:
    file = _file(workload, device, folder)
    return pickle.loads(file.read_bytes()) if file.exists() else None


def reference(workload: Workload, device: str, folder: Path | None = None) -> Reference:
    """Kept in ``folder``, because float64 is slow."""
    if folder and (found := kept(workload, device, folder)):
        return found
    if "ONNX Runtime" in workload.sides:  # The model may exist only as an ONNX file.
        found = Reference(*[first_result(workload, "ONNX Runtime", device)] * 2)
    else:
        found = Reference(in_float64(workload, device), first_result(workload, "eager", device))
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        file = _file(workload, device, folder)
        file.with_suffix(".part").write_bytes(pickle.dumps(found))
        file.with_suffix(".part").replace(file)
    return found


def in_float64(workload: Workload, device: str) -> Result:
    side = with_torch.prepare(workload, device, channels_last=False, double=True)()
    return side.result(side.call())


def _errors(found: dict[str, np.ndarray], exact: dict[str, np.ndarray]) -> dict[str, float]:
    """Distances over norms, leaving out tensors that are zero in both, such as frozen weights'."""
    found = dict.fromkeys(exact, np.zeros(1)) | found  # An unused weight may have no gradient.
    norms = {name: np.linalg.norm(tensor) for name, tensor in exact.items()}
    least = _SMALLEST_SCALE * statistics.median([norm for norm in norms.values() if norm] or [1])
    return {
        name: float(np.linalg.norm(found[name] - exact[name]) / max(norm, least))
        for name, norm in norms.items()
        if norm or found[name].any()
    }


def check(workload: Workload, result: Result, against: Reference, slack: float = 0.0) -> float:
    """Raises ``Disagreement``, or returns the median gradient's (or else the output's) error."""
    medians, beyond = {}, []
    for kind in result.keys() & against.exact.keys():
        errors = _errors(result[kind], against.exact[kind])
        eager = _errors(against.eager[kind], against.exact[kind])
        kinked = workload.kinks and not workload.smooth and kind != "forward"
        for name, error in errors.items():
            limit = _TIMES_EAGER * eager.get(name, 0) + (_ONE_KINK if kinked else _ROUNDING) + slack
            if not error <= limit:
                beyond.append((error / limit, f"{kind} of {name}", error, eager.get(name, 0)))
        if errors:
            medians[kind] = statistics.median(errors.values())
    if beyond:
        _, what, error, eager_error = max(beyond)
        raise Disagreement(
            f"{len(beyond)} tensors are too far from the reference. The {what} is off by "
            f"{error:.1e}, and eager PyTorch's by {eager_error:.1e}."
        )
    return next(medians[kind] for kind in ("gradient", "change", "forward") if kind in medians)
