"""Starts a step on the direct back end, and switches to compiled code where that pays.

Compiling begins once running directly has lost as much time as compiling will cost, and goes on
beside training. The code takes over after a ``Trial``. All processes switch at the same call.
"""

import contextlib
import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from tremula._torch.inductor import describe
from tremula.backends import direct
from tremula.backends.module import Kernel
from tremula.backends.workers import Batch
from tremula.cache import Cache, digest, size_limit
from tremula.plan import Tuning
from tremula.runtime import compile_costs
from tremula.runtime.agreement import Agreement
from tremula.runtime.candidate import Candidate
from tremula.runtime.compile_costs import Costs
from tremula.toolchain import MISSING, compiler, warn_once
from tremula.transforms.routine import Routine

Log = Callable[[str], None]
_LEAST_GAIN = 0.03
"""Of a step, by the estimate. Below it, compiled code is not even tried."""
_MARKED_GAIN = 0.15
"""Below it, ``compile()`` does not wait for the compiler."""
_POLL = 0.02
_NICENESS, _NICENESS_BESIDE_ONE_THREAD = 10, 3
_UNCOMPILED = "Tremula runs the model uncompiled, which is slower."


def _run_on(threads: int, kernel: Kernel, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
    usual = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        return kernel(arguments)
    finally:
        torch.set_num_threads(usual)


class BackendSwitch:
    """``switch[routine]`` is what runs the routine now."""

    def __init__(
        self, runs: Mapping[Routine, int], tuning: Tuning, cache: Cache, agreement: Agreement
    ) -> None:
        """``runs`` says how often one call runs each routine."""
        self._runs, self._tuning, self._cache, self._agreement = runs, tuning, cache, agreement
        self._pinned = tuning.backend == "inductor"
        self._may_compile = tuning.backend != "direct"
        self._agreed = self._searched = False
        self._candidates = self._new_candidates(fused=True)
        self._uncompiled: dict[Routine, Kernel] = {}
        self._batch: Batch | None = None
        self._calls = self._threads = 0
        self.edition = 0
        """Rises whenever a routine gets another kernel, or its kernel has not settled."""
        self.compile_seconds = 0.0
        """How long calls have waited for the compiler."""

    def __getitem__(self, routine: Routine) -> Kernel:
        if (candidate := self._candidates.get(routine)) is None:  # The check of a call's inputs.
            if routine not in self._uncompiled:
                self._uncompiled[routine] = direct.build(routine.for_direct)
            return self._uncompiled[routine]
        if candidate.code is not None and not candidate.proven:
            return functools.partial(self._run_on_trial, candidate)
        if self._batch is not None and candidate.code is None:
            return functools.partial(_run_on, self._threads, candidate.direct)
        return candidate.code or candidate.direct

    @property
    def compiled(self) -> bool:
        """Whether any routine runs compiled code."""
        return any(candidate.code is not None for candidate in self._candidates.values())

    @property
    def gains(self) -> bool:
        """Whether compiled code may be faster."""
        slower = all(candidate.slower for candidate in self._candidates.values())
        return not slower and self._costs.saving >= _LEAST_GAIN * self._costs.remainder

    def rows(self) -> dict[str, int]:
        """The kernel rows that run, and in how many places."""
        return dict(sum((c.as_run.chooser.chosen for c in self._candidates.values()), Counter()))

    def before_call(self) -> None:
        self._calls += 1
        self._agree()
        if not self._may_compile:
            return
        if self._pinned or self._costs.saving >= self._costs.wait:  # This one call repays it.
            return self._compile_now()
        is_repaid = self._calls * self._costs.saving >= self._costs.price
        if not self._searched and (is_repaid or (self._calls == 1 and self._may_be_cached())):
            self._search_cache()
        if self._batch is not None:
            is_due = self._calls % max(int(_POLL / self._costs.saving), 1) == 0
            if is_due and self._agreement.all(not self._batch.remaining()):
                self._take_code()
        elif is_repaid and self._may_compile:
            self._start(beside=True)

    def compile(self, log: Log) -> None:
        """Wait for the code now, unless the back end is ``auto`` and would gain little."""
        if self._may_compile:
            self._agree()
            if self._pinned or self._costs.saving >= _MARKED_GAIN * self._costs.remainder:
                with self._turn(log) if self._agreement.alone else contextlib.nullcontext():
                    self._compile_now()

    @contextlib.contextmanager
    def _turn(self, log: Log) -> Iterator[None]:
        """Of separate jobs that share a cache and a model, only the first starts compilers."""
        with self._cache.turn(self._outline):
            log(f"Executable cache file locked by process {os.getpid()}")
            yield
            log(f"Process {os.getpid()} released the cache lock")

    @functools.cached_property
    def _costs(self) -> Costs:
        return compile_costs.estimate(self._runs)

    @functools.cached_property
    def _outline(self) -> str:
        """A key that steps of one size share. The keys of a large step's code take a second."""
        return digest([(len(r.graph.nodes), [*r.arguments.values()]) for r in self._runs])

    def _may_be_cached(self) -> bool:
        return self._agreement.all(self._cache.recall(self._outline) is not None)

    def _new_candidates(self, fused: bool) -> dict[Routine, Candidate]:
        settings = (fused, not self._pinned, self._cache, self._agreement)
        return {routine: Candidate(routine, *settings) for routine in self._runs}

    def _agree(self) -> None:
        """Processes may have other kernels, but must switch together and round updates alike."""
        if self._agreed:
            return
        if not self._agreement.alone:
            hindered = any(routine.for_direct.chooser.hindered for routine in self._runs)
            own = [hindered, *(round(seconds * 1e9) for seconds in self._costs)]
            anywhere, *costs = self._agreement.maximum(own)
            self._costs = Costs(*(nanoseconds / 1e9 for nanoseconds in costs))
            self._candidates = self._new_candidates(fused=not anywhere)
            self.edition += 1
        if self._may_compile and not self._pinned:
            self._may_compile = self.gains and self._costs.saving > 0
        self._agreed = True

    def _waiting(self) -> list[Candidate]:
        return [candidate for candidate in self._candidates.values() if candidate.wants_code]

    def _missing(self) -> list[Candidate]:
        return [c for c in self._waiting() if self._cache.get(c.compilation.key) is None]

    def _search_cache(self) -> None:
        obstacle = None
        try:
            self._missing()
        except Exception as error:  # Whatever went wrong, the direct back end still works.
            obstacle = f"Compiling cannot start ({describe(error)})."
        if self._all_clear(obstacle):
            for candidate in self._candidates.values():
                candidate.recall()
            if self._agreement.all(not self._missing()):
                self._take_code()
            self._searched = True

    def _start(self, beside: bool) -> None:
        compilations = {c.compilation.key: c.compilation for c in self._missing()}
        workers, threads = compile_costs.share_of_cores(beside)
        (self._threads,) = self._agreement.maximum([threads])
        niceness = (_NICENESS if threads > 1 else _NICENESS_BESIDE_ONE_THREAD) if beside else 0
        obstacle = MISSING if compilations and compiler() is None else None
        try:
            if compilations and not obstacle:
                size_limit()
                self._cache.create()
                self._batch = Batch([*compilations.values()], workers, niceness)
        except Exception as error:
            obstacle = f"Compiling cannot start ({describe(error)})."
        if self._all_clear(obstacle):
            self._batch = self._batch or Batch([], 0, 0)
            self.edition += 1

    def _all_clear(self, obstacle: str | None) -> bool:
        if not self._agreement.all(obstacle is None):
            warn_once(obstacle or "Another process cannot compile.", _UNCOMPILED)
            self._batch, self._may_compile = None, False
        return self._may_compile

    def _compile_now(self) -> None:
        start = time.perf_counter()
        try:
            if not self._searched:
                self._search_cache()
            while self._may_compile:
                if self._batch is None:
                    self._start(beside=False)
                if self._batch is not None:
                    self._wait(self._batch)
                    self._take_code()
        except BaseException:  # After Ctrl-C, the next call starts again.
            if self._batch is not None:
                self._batch.stop()
            self._batch = None
            raise
        finally:
            self.compile_seconds += time.perf_counter() - start

    def _wait(self, batch: Batch) -> None:
        quiet = None if self._tuning.show_progress else True  # None: unless on a terminal.
        layout = "Compiling: {n} of {total} routines |{bar}| {elapsed}"
        with tqdm(
            total=batch.size, bar_format=layout, disable=quiet, leave=False, delay=0.5, miniters=0
        ) as bar:
            while remaining := batch.remaining():
                bar.update(batch.size - remaining - bar.n)
                time.sleep(_POLL)

    def _take_code(self) -> None:
        failures = self._batch.failures if self._batch else {}
        for candidate in self._waiting():
            candidate.load(failures.get(candidate.compilation.key))
        self._cache.remember(self._outline, True)
        self._batch, self._may_compile = None, bool(self._waiting())
        self.edition += 1

    def _run_on_trial(self, candidate: Candidate, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        candidate.try_out(arguments, seasoned=self._calls > 1)
        self.edition += 1
        if candidate.wants_code:
            self._may_compile = True
            if self._pinned:  # As a run that finds the verdict in the cache will.
                self._compile_now()
                return self[candidate.routine](arguments)
        return (candidate.code or candidate.direct)(arguments)
