"""One routine's way from the direct back end to compiled code, and the verdicts on that code."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tremula._torch.inductor import describe
from tremula.backends import direct
from tremula.backends.inductor import Compilation
from tremula.backends.inductor_faults import suspects
from tremula.backends.module import Kernel
from tremula.cache import Cache, digest
from tremula.runtime.agreement import Agreement
from tremula.runtime.trial import Trial
from tremula.toolchain import warn_once
from tremula.transforms.routine import Routine

_MOST_TRIALS = 3


class Candidate:
    """Every process has one for the routine, and they take each step together.

    After a fault, the routine is compiled once more, with its uncommon operators left to PyTorch.
    """

    def __init__(
        self, routine: Routine, fused: bool, timed: bool, cache: Cache, agreement: Agreement
    ) -> None:
        """``fused`` chooses the direct back end's own rows. ``timed`` code must be faster."""
        self.routine, self._fused, self._timed = routine, fused, timed
        self._cache, self._agreement = cache, agreement
        self.code: Kernel | None = None
        self.proven = self.slower = False
        self._is_right = self._is_hopeless = False
        self._first_fault: tuple[str, str] | None = None
        """The key of the first attempt's verdict, and what was wrong with it."""
        self._trials = 0

    @property
    def as_run(self) -> Routine:
        """With the rows of the back end in use."""
        if self.code is not None:
            return self.routine.for_inductor
        return self.routine.for_direct if self._fused else self.routine

    @functools.cached_property
    def direct(self) -> Kernel:
        return direct.build(self.routine.for_direct if self._fused else self.routine)

    @functools.cached_property
    def compilation(self) -> Compilation:
        return Compilation.of(self.routine, self._cache)

    @property
    def wants_code(self) -> bool:
        return self.code is None and not self.slower and not self._is_hopeless

    def recall(self) -> None:
        """Take up the verdicts of earlier runs."""
        while not self._is_hopeless and (fault := self._shared_verdict("fault")):
            self._reject(fault)
        self._is_right = not self._is_hopeless and fault is not None
        if self._is_right:
            faster = self._shared_verdict("faster") if self._timed else True
            self.proven, self.slower = faster is True, faster is False

    def load(self, failure: str | None) -> None:
        """Take the code from the cache, unless compiling it has failed."""
        try:
            code = None if failure else self.compilation.load()
        except Exception as error:
            code, failure = None, describe(error)
        if self._agreement.all(code is not None):
            self.code = code
        else:  # This may pass, as a full disk does, so it is not remembered yet.
            self._reject(f"compilation failed: {failure or 'a process lacks the code'}")

    def try_out(self, arguments: Sequence[Tensor], seasoned: bool) -> None:
        """Unless the model is ``seasoned``, zeros in its first weights may hide a fault."""
        assert self.code is not None
        trial = Trial(self.routine, self.direct, self.code, arguments, self._agreement)
        if not self._is_right:
            if fault := trial.fault():
                self._cache.remember(self._key("fault"), fault)
                self._reject(fault)
                return
            self._trials += 1
            if not self._agreement.all(seasoned or not trial.blank or self._trials >= _MOST_TRIALS):
                return
            self._cache.remember(self._key("fault"), "")
            if self._first_fault:
                self._cache.remember(*self._first_fault)
        self.proven = not self._timed or trial.is_faster()
        if self._timed:
            self._cache.remember(self._key("faster"), self.proven)
        if not self.proven:
            self.code, self.slower = None, True

    def _reject(self, fault: str) -> None:
        self.code, self._trials = None, 0
        self._is_right = self.proven = False
        if self._first_fault:
            self._is_hopeless = True
            return
        self._first_fault = self._key("fault"), fault
        kept = suspects(self.routine.for_inductor.graph.nodes)
        self._is_hopeless = self._agreement.all(not kept)
        self.compilation = Compilation.of(self.routine, self._cache, kept)
        names = ", ".join(sorted({name.split(".")[1] for name in kept}))
        warn_once(
            f"Compiled code was rejected ({fault}).",
            "That part of the model runs uncompiled, which is slower"
            + (f", unless it is right with these left to PyTorch: {names}." if kept else "."),
        )

    def _shared_verdict(self, question: str) -> Any:
        """None, unless all processes have a verdict, and of the same kind."""
        verdict = self._cache.recall(self._key(question))
        kind = -1 if verdict is None else int(bool(verdict))
        highest, minus_lowest = self._agreement.maximum([kind, -kind])
        return verdict if highest == -minus_lowest else None

    def _key(self, question: str) -> str:
        return digest(self.compilation.key, question)
