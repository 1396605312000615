"""Feeds an Executable from a step's IO, and delivers its anchors."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from popart._dialect import broadcast_inputs
from popart._enums import AnchorReturnTypeId, SyntheticDataMode
from popart._errors import popart_runtime_error, poplar_application_runtime_error
from popart._session.anchors import FINAL_LOSS_SCALE, SCALARS, Anchor, accumulated
from popart._session.model import Model, numpy_type
from popart._session.optimizer import Binding
from popart._session.weights import HostWeights, read_device
from popart._step_io import IStepIO, Stream
from popart._tensor_info import NUMPY_TYPES, TensorInfo
from tremula.errors import InputError
from tremula.onnx import from_numpy, to_numpy
from tremula.plan import Grouping, Plan, Reduction
from tremula.program import LOSS, Program
from tremula.runtime.executable import Executable
from tremula.runtime.state import State

_STOPS = ("Abort Program", "Floating point exception")
"""How the messages start of the errors with which a program stops itself."""


class Runner:
    """A run is one call of the engine or, when the host must act between batches, one for each."""

    def __init__(
        self,
        model: Model,
        program: Program,
        plan: Plan,
        inputs: Sequence[str],
        anchors: Mapping[Anchor, TensorInfo],
        binding: Binding | None,
        weights: HostWeights,
    ) -> None:
        """The first anchors are the Program's outputs, in order."""
        self._program, self._binding, self._weights = program, binding, weights
        self._anchors, self._batches = list(anchors), plan.iterations
        self._unused = {*model.inputs, *model.initializers} - set(inputs)
        shared = broadcast_inputs(model.proto)
        groups = tuple(Grouping(plan.replicas if name in shared else 1) for name in inputs)
        self._plan = replace(plan, input_groups=groups if shared else ())
        axes = plan.iterations, plan.accumulation
        self.inputs = {
            name: Stream(name, numpy_type(s.dtype), s.shape, (*axes, group.count(plan.replicas)))
            for name, s, group in zip(inputs, program.inputs, groups, strict=True)
        }
        self.outputs = {
            anchor.name: Stream(
                anchor.name,
                NUMPY_TYPES[info.dataType()],
                tuple(info.shape()),
                anchor.axes(*axes, plan.replicas),
            )
            for anchor, info in anchors.items()
        }
        self._synthetic: list[Tensor] | None = None
        self._stepwise = self._batches > 1 and any(a.needs_each_batch for a in anchors)
        self.executable = self._executable(self._new_state(), self._stepwise)

    def _new_state(self) -> State:
        return State({name: self._weights.tensors[name] for name in self._program.state})

    def _executable(self, state: State, stepwise: bool) -> Executable:
        anchors = self._anchors[: len(self._program.outputs)]
        plan = replace(
            self._plan,
            iterations=1 if stepwise else self._batches,
            outputs=tuple(anchor.output for anchor in anchors),
        )
        if self._binding is None:
            return Executable(self._program, plan, state)
        return Executable(self._program, plan, state, self._binding.hyper, self._binding.loss_scale)

    def run_batches_singly(self) -> None:
        """From now on. That takes a new Executable, which is not attached."""
        if self._stepwise or self._batches == 1:
            return
        new = self._executable(self.executable.state, stepwise=True)
        new.observer = self.executable.observer
        self.executable, self._stepwise = new, True

    def without_training(self) -> "Runner":
        """A runner of the forward pass alone, with state of its own."""
        for anchor in self._anchors:
            if anchor.kind != "tensor":
                raise popart_runtime_error(f"The forward pass alone has no '{anchor.name}'.")
        graph, other = self._program.graph, copy.copy(self)
        graph = graph.extract({key: node for key, node in graph.outputs.items() if key != LOSS})
        other._program = replace(self._program, graph=graph, parameters=frozenset())
        other._plan, other._binding = replace(self._plan, optimizer=None), None
        other.executable = other._executable(self._new_state(), self._stepwise)
        return other

    def run(self, io: IStepIO) -> None:
        io._check(self.inputs, self.outputs, self._unused)
        calls = self._batches if self._stepwise else 1
        sums: dict[str, Tensor] = {}
        for call in range(calls):
            inputs = [_tensor(io._read(s, s.count // calls)) for s in self.inputs.values()]
            for anchor, x in zip(self._anchors, self._values(inputs), strict=True):
                if anchor.returns.id() is AnchorReturnTypeId.Sum:
                    x = sums[anchor.name] = sums[anchor.name] + x if call else x
                due, stream = anchor.due(x, call, calls), self.outputs[anchor.name]
                io._write(stream, to_numpy(due).reshape(due.shape[:2].numel(), stream.size))

    def run_on_synthetic_data(self, mode: SyntheticDataMode) -> None:
        """Every micro-batch has the same made-up data, and nothing is returned."""
        if self._synthetic is None:
            random = np.random.default_rng(0)
            self._synthetic = [_made_up(s, mode, random) for s in self.inputs.values()]
        calls = self._batches if self._stepwise else 1
        for _ in range(calls):
            self._call([x[: len(x) // calls] for x in self._synthetic])

    def _call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        try:
            return self.executable.run(inputs)
        except InputError as error:
            stops = error.message.startswith(_STOPS)
            kind = poplar_application_runtime_error if stops else popart_runtime_error
            raise kind(str(error)) from error

    def _values(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run one call, and return what it gives each anchor."""
        executable, plan = self.executable, self.executable.plan
        others = self._anchors[len(self._program.outputs) :]
        final_scale = executable.loss_scale if others else None
        values = self._call(inputs)
        for index, anchor in enumerate(self._anchors[: len(values)]):
            if anchor.kind == "accumulated":
                every = accumulated(values[index], plan.reduction is Reduction.RUNNING_MEAN)
                values[index] = anchor.kept(every)
        if not others:
            return values
        assert self._binding is not None
        first = plan.process_index * plan.replicas
        state = read_device(executable, self._binding, [anchor.subject for anchor in others])
        for anchor in others:
            if anchor.kind == "scalar":
                scale = final_scale if anchor.name == FINAL_LOSS_SCALE else self._binding.loss_scale
                x = torch.tensor(SCALARS[anchor.name](self._binding.hyper[0], np.float32(scale)))
            elif anchor.subject in state:
                x = state[anchor.subject]
            else:  # No anchor or loss depends on this weight.
                x = self._weights.get(anchor.subject)
            x = self._weights.per_replica(anchor.subject, x, range(first, first + plan.replicas))
            every = x.expand(plan.iterations, plan.accumulation, *x.shape)
            values.append(anchor.kept(every))
        return values


def _tensor(array: np.ndarray) -> Tensor:
    """It shares the array's memory where PyTorch can."""
    native = array.dtype.isbuiltin == 1 and array.flags.writeable and array.flags.aligned
    return torch.from_numpy(array) if native else from_numpy(array)


def _made_up(stream: Stream, mode: SyntheticDataMode, random: np.random.Generator) -> Tensor:
    dtype, shape = stream.dtype, (1, stream.size)
    if mode is SyntheticDataMode.Zeros:
        data: np.ndarray = np.zeros(shape)
    elif mode is SyntheticDataMode.RandomNormal:
        data = random.standard_normal(shape)
    elif dtype.kind in "iu":
        data = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    elif dtype.kind == "b":
        data = random.integers(0, 2, shape)
    else:
        data = random.uniform(-1, 1, shape) * torch.finfo(_tensor(np.zeros(1, dtype)).dtype).max
    with np.errstate(invalid="ignore"):
        return from_numpy(np.repeat(data.astype(dtype), stream.count, 0))
