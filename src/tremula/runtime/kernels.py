"""Chooses the back end, and switches from direct to compiled when that will pay."""

import time
from collections import Counter
from collections.abc import Mapping

import torch
from torch import fx
from tqdm import tqdm

from tremula.backends import direct, inductor
from tremula.backends.module import Kernel
from tremula.cache import Cache
from tremula.graph import new_bytes
from tremula.plan import Tuning
from tremula.runtime.agreement import Agreement
from tremula.toolchain import MISSING, compiler, warn_once
from tremula.transforms.routine import Routine

# A model of costs, in seconds. It counts work and never reads a clock, so that every run,
# and every process of a run, switches at the same call.
_DISPATCH = 3e-6
_MEMORY_PER_BYTE = 1 / 4e9  # Of a result, whose operands must be read too.
_COMPILE_ROUTINE = 8.0
_COMPILE_POINTWISE = 0.01
_COMPILE_OTHER = 0.12
_LEAST_GAIN = 0.15
"""Of a step. Below it, the direct back end's order and reuse of memory are worth as much."""

_UNCOMPILED = "Tremula runs the model uncompiled, which is slower."


def _is_pointwise(node: fx.Node) -> bool:
    cast = node.target is torch.ops.aten._to_copy.default
    return cast or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _saving(routine: Routine) -> float:
    """What compiling saves on one run: dispatch, and element-wise passes over memory."""
    nodes = routine.for_direct.graph.nodes
    fusable = filter(_is_pointwise, nodes)
    return len(nodes) * _DISPATCH + sum(map(new_bytes, fusable)) * _MEMORY_PER_BYTE


def _remainder(routine: Routine) -> float:
    """The least that a compiled run on a CPU still takes: the other operators' passes."""
    others = (node for node in routine.for_direct.graph.nodes if not _is_pointwise(node))
    return sum(map(new_bytes, others)) * _MEMORY_PER_BYTE if routine.device.type == "cpu" else 0


def _compile_cost(routine: Routine) -> float:
    nodes = filter(new_bytes, routine.graph.nodes)
    costs = (_COMPILE_POINTWISE if _is_pointwise(node) else _COMPILE_OTHER for node in nodes)
    return _COMPILE_ROUTINE + sum(costs)


class Kernels:
    """A kernel for each routine. They are all direct, or all compiled."""

    def __init__(
        self,
        runs: Mapping[Routine, int],
        tuning: Tuning,
        cache: Cache,
        agreement: Agreement,
    ) -> None:
        """``runs`` says how often one call runs each routine."""
        self._routines, self._cache, self._agreement = list(runs), cache, agreement
        self._show_progress = tuning.show_progress
        self._kernels: dict[Routine, Kernel] = {}
        self._saving = sum(_saving(routine) * count for routine, count in runs.items())
        remainder = sum(_remainder(routine) * count for routine, count in runs.items())
        self._forced = tuning.backend == "inductor"
        self.gains = self._saving >= _LEAST_GAIN * remainder
        """Whether compiled code would be markedly faster."""
        self._may_compile = tuning.backend != "direct"
        self._unpaid = sum(map(_compile_cost, runs))
        self._compilations: list[inductor.Compilation] = []
        self._called = self._agreed = self.compiled = False
        self._fuses = True
        self.compile_seconds = 0.0

    def __getitem__(self, routine: Routine) -> Kernel:
        if routine not in self._kernels:
            self._kernels[routine] = direct.build(self._as_run(routine))
        return self._kernels[routine]

    def _as_run(self, routine: Routine) -> Routine:
        """With the rows of the back end in use."""
        if self.compiled:
            return routine.for_inductor
        return routine.for_direct if self._fuses else routine

    def rows(self) -> dict[str, int]:
        """The kernel rows that the back end in use runs, and in how many places."""
        return dict(sum((self._as_run(r).chooser.chosen for r in self._routines), Counter()))

    def before_call(self) -> None:
        """Compile once running directly has lost as much time as compiling will take."""
        first, self._called = not self._called, True
        self._agree()
        if not self._may_compile:
            return
        self._unpaid -= self._saving
        if self._forced or self._unpaid <= 0 or (first and self._is_cached()):
            self.compile()

    def _agree(self) -> None:
        """Processes may have other kernels, but must switch together and round updates alike."""
        if not self._agreed and not self._agreement.alone:
            hindered = any(routine.for_direct.chooser.hindered for routine in self._routines)
            own = [hindered, self.gains, round(self._saving * 1e9), round(self._unpaid * 1e9)]
            anywhere, gains, saving, unpaid = self._agreement.maximum(own)
            self._fuses, self.gains = not anywhere, bool(gains)
            self._saving, self._unpaid = saving / 1e9, unpaid / 1e9
        self._may_compile &= self._forced or self.gains
        self._agreed = True

    def compile(self) -> None:
        if self._may_compile:
            self._agree()
        if not self._may_compile:
            return
        start, kernels = time.perf_counter(), []
        cached = self._is_cached()
        if not cached and compiler() is None:
            warn_once(MISSING, _UNCOMPILED)
        else:
            quiet = True if cached or not self._show_progress else None  # None: unless a terminal.
            try:
                for compilation in tqdm(self._all(), "Compiling", disable=quiet, leave=False):
                    kernels.append(compilation.kernel())
            except Exception as error:  # Whatever went wrong, the direct back end still works.
                reason = str(error).strip().partition("\n")[0][:300]
                warn_once(f"Compilation failed ({type(error).__name__}: {reason}).", _UNCOMPILED)
        # Processes must round alike, or their copies of the weights would drift apart.
        if self._agreement.all(len(kernels) == len(self._routines)):
            self._kernels = dict(zip(self._routines, kernels, strict=True))
            self.compiled = True
        # Only now, so that the next call tries again after Ctrl-C.
        self._may_compile, self._compilations = False, []
        self.compile_seconds = time.perf_counter() - start

    def _all(self) -> list[inductor.Compilation]:
        if not self._compilations:
            self._compilations = [
                inductor.prepare(routine.for_inductor, self._cache) for routine in self._routines
            ]
        return self._compilations

    def _is_cached(self) -> bool:
        try:
            cached = all(compilation.is_cached() for compilation in self._all())
        except Exception:  # Compiling meets the same error, and reports it.
            cached = False
        return self._agreement.all(cached)
