"""Tries a routine's compiled code against its direct form, on the arguments of a real run.

Each attempt runs on the arguments themselves, and what it wrote is then put back from one copy,
which is kept on the host. Of its outputs only a sample is kept.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tremula._torch.inductor import describe
from tremula.backends.module import Kernel
from tremula.graph import Key, tensors_in, value
from tremula.ops.host import without_the_host
from tremula.runtime.agreement import Agreement
from tremula.transforms.routine import Routine

_SAMPLE = 2**16
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2
"""Of an output, or of its change if the routine updates it."""
_NUDGE = 4e-6
"""Well above what another order of rounding does to a value, and far below a fault."""
_NUDGED_RUNS, _MARGIN = 6, 5
_MOST_NUDGED_COPIES = 256 * 2**20
_TIMING_SECONDS, _FEWEST_TIMINGS, _MOST_TIMINGS = 0.2, 2, 20
_CALL, _ARGUMENT = 20e-6, 1e-6
"""What calling compiled code takes from Python, but not from the native interpreter."""


def _sample(x: Tensor) -> Tensor:
    x = torch.view_as_real(x) if x.is_complex() else x
    part = x.reshape(-1)[:: x.numel() // _SAMPLE | 1]
    return part.to("cpu", torch.float64 if x.is_floating_point() else torch.int64, copy=True)


def _size(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).norm())


def _distance(a: Tensor, b: Tensor) -> float:
    """For integers, how many differ."""
    if not a.is_floating_point():
        return float((a != b).sum())
    gaps = torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b)
    return float(gaps.nan_to_num(math.inf, math.inf, math.inf).norm())


def _nudge(x: Tensor, seed: int) -> Tensor:
    """Change the last digits of ``x`` in place. Whole numbers may be labels, so they stay."""
    signs = torch.randint(2, x.shape, generator=torch.Generator().manual_seed(seed // 2))
    step = max(_NUDGE, torch.finfo(x.dtype).eps) * (-1) ** seed
    factors = 1 + (signs.to(x.device, x.dtype) * 2 - 1) * step
    return x.mul_(torch.where(x == x.round(), 1, factors))


class Trial:
    """All processes try a routine together, since it may hold collectives."""

    def __init__(
        self,
        routine: Routine,
        direct: Kernel,
        compiled: Kernel,
        arguments: Sequence[Tensor],
        agreement: Agreement,
    ) -> None:
        self._routine, self._direct, self._compiled = routine, direct, compiled
        self._arguments = dict(zip(routine.arguments, arguments, strict=True))
        self._agreement = agreement
        self._before = {key: self._arguments[key].to("cpu", copy=True) for key in routine.writes}
        self.blank = False
        """Whether an output stayed as it was, as under a zero gradient, and so proved nothing."""

    def fault(self) -> str | None:
        """What is wrong with the compiled code, if anything."""
        expected, faults = self._changes(self._direct, self._arguments), {}
        self.blank = not all(x.any() for x in expected.values() if x.is_floating_point())
        try:
            found, failure = self._changes(self._compiled, self._arguments), None
            faults = {key: _distance(x, expected[key]) for key, x in found.items()}
        except Exception as error:
            failure = f"it raised {describe(error)}"
        allowed = self._tolerances(expected)
        # Some outputs are all rounding error, as a bias's gradient is before a normalisation.
        # So a difference counts only if the direct results are far less sensitive than that.
        for seed in range(_NUDGED_RUNS + 1):
            faults = {key: gap for key, gap in faults.items() if gap > allowed[key]}
            if seed == _NUDGED_RUNS or self._agreement.all(not faults):
                break
            nudged = self._changes(self._direct, self._nudged(seed))
            for key in faults:
                allowed[key] = max(allowed[key], _MARGIN * _distance(nudged[key], expected[key]))
        if faults:
            key = next(iter(faults))
            failure = f"it gave other values for {key.kind} {key.name!r}"
        if self._agreement.all(failure is None):
            return None
        return failure or "it failed in another process"

    def is_faster(self) -> bool:
        (estimate,) = self._agreement.maximum([round(self._time(self._direct) * 1e9)])
        count = min(max(round(_TIMING_SECONDS * 1e9 / estimate), _FEWEST_TIMINGS), _MOST_TIMINGS)
        pairs = [(self._time(self._compiled), self._time(self._direct)) for _ in range(count)]
        least = (round(min(times) * 1e9) for times in zip(*pairs, strict=True))
        compiled, direct = self._agreement.maximum([*least])
        return (compiled - direct) / 1e9 < _CALL + _ARGUMENT * len(self._arguments)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        try:
            with without_the_host():
                yield
        finally:
            for key, before in self._before.items():
                self._arguments[key].copy_(before)

    def _changes(self, kernel: Kernel, arguments: dict[Key, Tensor]) -> dict[Key, Tensor]:
        """A sample of each output, less its old value if the routine reads that."""
        routine = self._routine
        with self._undone():
            read = (key for key in routine.writes if key in routine.graph.inputs)
            old = {key: _sample(arguments[key]).nan_to_num(0, 0, 0) for key in read}
            outputs = dict(zip(routine.results, kernel([*arguments.values()]), strict=True))
            outputs |= {key: arguments[key] for key in routine.writes}
            return {key: _sample(x) - old.get(key, 0) for key, x in outputs.items()}

    def _tolerances(self, changes: dict[Key, Tensor]) -> dict[Key, float]:
        graph = self._routine.graph
        dtypes = {x.dtype for x in tensors_in([value(node) for node in graph.nodes])}
        tolerance = _HALF_TOLERANCE if dtypes & {torch.half, torch.bfloat16} else _TOLERANCE
        allowed = {}
        for key, change in changes.items():
            if not change.is_floating_point():  # Ties and thresholds may fall the other way.
                allowed[key] = tolerance * change.numel()
                continue
            allowed[key] = tolerance * _size(change)
            if key in self._before and key in graph.inputs:  # The new value is rounded too.
                before = self._before[key]
                allowed[key] += 2 * torch.finfo(before.dtype).eps * _size(_sample(before))
        return allowed

    def _nudged(self, seed: int) -> dict[Key, Tensor]:
        arguments, room = dict(self._arguments), _MOST_NUDGED_COPIES
        floats = {k: x for k, x in arguments.items() if x.is_floating_point() and not x.is_mkldnn}
        for key, x in sorted(floats.items(), key=lambda item: item[1].nbytes):
            if key in self._before:
                _nudge(x, seed)
            elif (room := room - x.nbytes) >= 0:
                arguments[key] = _nudge(x.clone(), seed)
        return arguments

    def _time(self, kernel: Kernel) -> float:
        arguments, device = [*self._arguments.values()], self._routine.device
        synchronize = torch.get_device_module(device).synchronize
        with self._undone():
            synchronize(device)
            start = time.perf_counter()
            kernel(arguments)
            synchronize(device)
            return time.perf_counter() - start
