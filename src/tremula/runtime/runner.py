"""Runs one rank's calls of a Step on a State, all or nothing."""

import contextlib
import ctypes
from collections.abc import Mapping, Sequence

from torch import Tensor

from tremula._torch.functional import without_autograd
from tremula.cache import Cache, folder_for
from tremula.errors import InputError
from tremula.graph import Key
from tremula.kernels.arena import arena_for
from tremula.runtime import off_chip, team
from tremula.runtime.agreement import Agreement
from tremula.runtime.backend_switch import BackendSwitch
from tremula.runtime.binding import Binding
from tremula.runtime.interrupts import DeferredInterrupt
from tremula.runtime.observer import Watch
from tremula.runtime.state import KINDS, State, plain_tensors
from tremula.runtime.streams import Streams
from tremula.transforms.checks import PASSED
from tremula.transforms.coefficients import STEADY, Coefficients
from tremula.transforms.layout import Life
from tremula.transforms.schedule import If, refs_in, runs_in, walk
from tremula.transforms.step import Step, written_by


class Runner:
    def __init__(self, step: Step, state: State, coefficients: Coefficients | None) -> None:
        self.step, self.state, self._coefficients = step, state, coefficients
        self._plan = plan = step.layout.plan
        self._agreement, self._folder = Agreement(plan), folder_for(plan.tuning)
        runs = step.runs
        if plan.processes > 1:  # Ranks try compiled code together, but may take different branches.
            branches = [action for action, _ in walk(step.schedule.body) if isinstance(action, If)]
            optional = {run.routine for run in runs_in(branches)}
            runs = {routine: count for routine, count in runs.items() if routine not in optional}
        self.kernels = BackendSwitch(runs, plan.tuning, Cache(self._folder), self._agreement)
        self._streams = Streams(step, to_host=not state.borrows)
        slots = step.layout.slots
        early = written_by(step.input_check, step.layout) if step.input_check else []
        self._checked = {r.key for r in refs_in(step.input_check.body if step.input_check else ())}
        self._early_checks = [key for key in early if key.kind == "check"]
        self._bounds = {step.checks[key].bounds for key in self._early_checks}
        self._late_checks = [key for key in step.written if key.kind == "check"]
        self._changing = [key for key in step.written if key.kind in KINDS]
        self._buffers = [key for key in self._changing if slots[key].per_replica]
        self._own: dict[Key, Tensor] = {}
        self._binding: Binding | None = None
        self._arena: contextlib.AbstractContextManager[None] | None = None
        self._done = ctypes.c_int64()

    def bind(self) -> Binding:
        """Give the State the form that this step needs, unless it has that form."""
        if self._binding is None or self._binding.edition != self.state.edition:
            self._binding = None  # The old derived values go before the new ones are made.
            with plain_tensors(), without_autograd():
                self._own = self._own or self._allocate()
                self._binding = Binding(self.step, self.state, self._own, self.kernels)
        return self._binding

    def release(self) -> None:
        """Give back the memory that is kept between calls."""
        self._own, self._binding, self._arena = {}, None, None

    def set_coefficients(self, coefficients: Coefficients) -> None:
        self._coefficients = coefficients
        if self._own:
            self._own[STEADY].copy_(coefficients.steady)

    def run(self, inputs: Sequence[Tensor], watch: Watch | None = None) -> list[Tensor]:
        self.kernels.before_call()
        binding, state, plan = self.bind(), self.state, self._plan
        if self._arena is None:
            self._arena = self._new_arena()
        with without_autograd():
            state.copy_in(binding.mirrored)
            # Read before the ranks meet, after which a quick one may already advance them.
            start, self._done.value = (state.micro_batches, state.updates), 0
            call = self._accept(inputs, binding, watch, start)
            with self._arena:
                before = self._snapshot(binding) if self._late_checks else {}
            try:
                with self._arena:
                    binding.run(call, self._done, watch)
                if self._late_checks:
                    self._undo_if_failed(binding, before)
                self._advance(*start)
            except BaseException:  # Ctrl-C can come at any point, so advancing twice is harmless.
                if self._failure(self._late_checks):  # The updates so far came from bad data.
                    self._restore(binding, before)
                self._clear_accumulators(binding)
                self._advance(*start)
                raise
            else:
                if plan.broadcast_buffers and plan.total_replicas > 1:
                    self._agreement.broadcast([binding.tensors[key] for key in self._buffers])
            finally:
                if binding.mirrored:
                    state.copy_out(key for key in binding.mirrored if key in self.step.written)
            return self._streams.results(call, inputs)

    def _allocate(self) -> dict[Key, Tensor]:
        slots = self.step.layout.slots
        slots = {k: s for k, s in slots.items() if s.life is Life.STORED and k.kind not in KINDS}
        own = off_chip.allocate_mapped(slots, self._folder)
        for key in slots.keys() - own.keys():
            own[key] = off_chip.allocate(slots[key]).fill_(PASSED if key.kind == "check" else 0)
        if self._coefficients is not None:
            own[STEADY].copy_(self._coefficients.steady)
        return own | {key: x.to(key.name[1]) for key, x in self.step.constants.items()}

    def _new_arena(self) -> contextlib.AbstractContextManager[None]:
        # Whoever shards tensors, or moves them off chip, wants the memory back.
        if any(slot.off_chip or slot.sharded for slot in self.step.layout.slots.values()):
            return contextlib.nullcontext()
        return arena_for(self.step.graphs_on_cpu(), Cache(self._folder))

    def _accept(
        self,
        inputs: Sequence[Tensor],
        binding: Binding,
        watch: Watch | None,
        counts: tuple[int, int],
    ) -> dict[Key, Tensor]:
        """The call's own tensors, if all processes' inputs are good."""
        state, error, call = self.state, None, {}
        try:
            call = self._streams.inputs(inputs, leave=watch is None and binding.uploads())
            if self._early_checks and (watch or not self._is_plainly_good(call)):
                error = self._check_inputs(call, binding, watch)
        except InputError as bad_input:
            error = bad_input
        shared_seed = self._raise_together(error, state.seed)
        self._streams.add_outputs(call)
        return call | self._streams.scalars(state.seed, shared_seed, *counts, self._coefficients)

    def _is_plainly_good(self, call: Mapping[Key, Tensor]) -> bool:
        """A short cut for labels and indices that are inputs."""
        if None in self._bounds:
            return False
        for key, low, size in filter(None, self._bounds):
            if not call[key].is_cpu:  # Each number read from a GPU is a wait.
                return False
            least, most = call[key].aminmax()
            if least.item() < low or most.item() >= size:
                return False
        return True

    def _check_inputs(
        self, call: Mapping[Key, Tensor], binding: Binding, watch: Watch | None
    ) -> InputError | None:
        slots, binding.input_check.watch = self.step.layout.slots, watch
        checked = self._checked & call.keys()
        whole = {key: call[key].flatten(0, 1).to(slots[key].device) for key in checked}
        binding.input_check.run(whole, 1, ctypes.c_int64())
        return self._failure(self._early_checks)

    def _failure(self, checks: Sequence[Key]) -> InputError | None:
        for key in checks:
            if (offender := self._own[key].item()) != PASSED:
                for other in checks:
                    self._own[other].fill_(PASSED)
                check = self.step.checks[key]
                return InputError(check.message.replace("{value}", str(offender)), check.source)
        return None

    def _raise_together(self, error: InputError | None, seed: int) -> int:
        """Raise in every rank if any has an error. Returns the first rank's seed."""
        if not self._agreement.alone:
            error = team.meet(
                error, lambda errors: [next(filter(None, errors), None)] * len(errors)
            )
            own = (self._agreement.process + 1) * (error is not None)
            failed, seed = self._agreement.maximum([own, self._agreement.from_first(seed % 2**63)])
            if failed and error is None:
                error = InputError(f"Process {failed - 1} was given bad data: see its error.")
        if error is not None:
            raise error
        return seed % 2**63

    def _snapshot(self, binding: Binding) -> dict[Key, Tensor]:
        keys = (key for key in self._changing if key.kind != "accumulator")
        return {key: binding.tensors[key].clone() for key in keys}

    def _undo_if_failed(self, binding: Binding, before: Mapping[Key, Tensor]) -> None:
        try:
            self._raise_together(self._failure(self._late_checks), 0)
        except InputError:
            self._restore(binding, before)
            raise
        self.state.evict(before)

    def _restore(self, binding: Binding, before: Mapping[Key, Tensor]) -> None:
        with DeferredInterrupt():
            for key, tensor in before.items():
                binding.tensors[key].copy_(tensor)
            self._done.value = 0
            self.state.evict(before)

    def _clear_accumulators(self, binding: Binding) -> None:
        for key in (key for key in self._changing if key.kind == "accumulator"):
            binding.tensors[key].zero_()
            self.state.evict([key])

    def _advance(self, micro_batches: int, updates: int) -> None:
        state, plan, done = self.state, self._plan, self._done.value
        state.micro_batches = micro_batches + plan.micro_batches // self.step.schedule.rounds * done
        state.updates = updates + (done if plan.optimizer is not None else 0)
