"""Finds the tensors that a Step's schedule uses in every call, and what runs it on them."""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from tremula._torch.cuda import convolutions_as_products
from tremula.backends import direct
from tremula.backends.native import NativeInterpreter, NativeKernel
from tremula.graph import Key
from tremula.runtime import team
from tremula.runtime.backend_switch import BackendSwitch
from tremula.runtime.graph_loop import GraphLoop, graph_loop
from tremula.runtime.interpreter import Interpreter, with_strides
from tremula.runtime.observer import Watch
from tremula.runtime.state import KINDS, State
from tremula.transforms.layout import Life
from tremula.transforms.schedule import Run
from tremula.transforms.step import Step


class Binding:
    """It holds for one edition of the State."""

    def __init__(
        self, step: Step, state: State, own: Mapping[Key, Tensor], kernels: BackendSwitch
    ) -> None:
        """``own`` has the constants, and the stored slots that are not the State's."""
        self._step, self._kernels = step, kernels
        slots = step.layout.slots
        shared = {k: s for k, s in slots.items() if s.life is Life.STORED and k.kind in KINDS}
        self.tensors = {**own, **state.bind(shared, step.layout.plan)}
        state.declare(shared.keys() & step.written, step.frozen_sources)
        for prelude in step.preludes:
            self._derive(prelude, state)
        self.mirrored = state.mirrored(shared)
        self.edition = state.edition
        self._python = Interpreter(step.schedule, self.tensors, kernels.__getitem__)
        if step.input_check is not None:
            self.input_check = Interpreter(step.input_check, self.tensors, kernels.__getitem__)
        self._faster: NativeInterpreter | GraphLoop | None = None
        self._kernels_seen, self._calls = -1, 0
        on_gpu = any(device.type == "cuda" for device in step.layout.devices)
        self._precision: Callable[[], contextlib.AbstractContextManager[None]] = (
            convolutions_as_products if on_gpu else contextlib.nullcontext
        )

    def uploads(self) -> bool:
        """Whether inputs are best left on the host, to be fetched as they are needed."""
        return isinstance(self._faster, GraphLoop) and self._kernels_seen == self._kernels.edition

    def run(self, call: Mapping[Key, Tensor], done: ctypes.c_int64, watch: Watch | None) -> None:
        """``call`` has the tensors of the slots that are not stored, always in one order."""
        if self._kernels_seen != self._kernels.edition:
            self._kernels_seen, self._calls = self._kernels.edition, 0
            self._faster = self._native(call)
        if self._calls == 1 and self._faster is None and self._kernels.compiled:
            self._faster = self._graph(call)  # In the first call, Triton's kernels tune themselves.
        self._calls += 1
        self._python.watch = watch
        chosen = self._python if watch or not self._faster else self._faster
        try:
            with self._precision(), team.side_by_side():
                chosen.run(call, self._step.schedule.rounds, done)
        finally:
            self._python.watch = None

    def _derive(self, run: Run, state: State) -> None:
        """Run a prelude, for those of its results that no executable has made yet."""
        prelude, keys = run.routine, {key: run.ref(key).key for key in run.routine.results}
        self.tensors |= {k: x for k in keys.values() if (x := state.derived.get(k)) is not None}
        missing = {k: prelude.graph.outputs[k] for k in keys if keys[k] not in self.tensors}
        if missing:
            part = replace(prelude, graph=prelude.graph.extract(missing), results=tuple(missing))
            values = direct.build(part)([self.tensors[r.key] for r in run.refs(part.arguments)])
            for key, x in zip(map(keys.__getitem__, missing), values, strict=True):
                _, spec = key.name
                state.derived[key] = self.tensors[key] = x if x.is_mkldnn else with_strides(x, spec)

    def _native(self, call: Mapping[Key, Tensor]) -> NativeInterpreter | None:
        step = self._step
        kernels = {routine: self._kernels[routine] for routine in step.runs}
        native = {r: kernel for r, kernel in kernels.items() if isinstance(kernel, NativeKernel)}
        on_cpu = all(device.type == "cpu" for device in step.layout.devices)
        if not native or len(native) < len(kernels) or not on_cpu:
            return None
        return NativeInterpreter(step.schedule, self.tensors, list(call), native)

    def _graph(self, call: Mapping[Key, Tensor]) -> GraphLoop | None:
        self._python.watch = None
        record = functools.partial(self._python.run, done=ctypes.c_int64())
        try:
            with self._precision():
                return graph_loop(self._step, record, call)
        except RuntimeError as error:  # Nothing has run, so the state is as it was.
            reason = str(error.__context__ or error).strip().partition("\n")[0]
            warnings.warn(f"The step runs without a CUDA graph ({reason}).", stacklevel=2)
            return None
