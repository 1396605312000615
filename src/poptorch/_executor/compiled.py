"""A compiled model: how it is made from a model, options and arguments, and how it is called."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from poptorch._errors import create_error, translate
from poptorch._executor import batching, host_weights, proto_file, reporting
from poptorch._executor.anchors import Anchors
from poptorch._executor.arguments import Signature
from poptorch._executor.devices import Device
from poptorch._executor.differences import Differences
from poptorch._executor.host_weights import HostWeights
from poptorch._executor.optimizer_binding import OptimizerBinding
from poptorch._executor.plan import ipus_needed, make_plan, weight_grouping
from poptorch._executor.tracing import trace
from poptorch._logging import logger
from poptorch._options.validation import validate
from poptorch.enums import ConnectionType, OutputMode
from poptorch.options import Options
from tremula import report
from tremula.errors import TremulaError
from tremula.plan import Strategy
from tremula.runtime.executable import Executable


class Compiled:
    """Everything that ``destroy()`` throws away. It trains if there is a ``binding``."""

    def __init__(
        self,
        model: Any,
        signature: Signature,
        options: Options,
        binding: OptimizerBinding | None,
        groupings: Mapping[str, Any],
        differences: Differences,
        owner: Any,
    ) -> None:
        """A failure leaves no IPU taken."""
        training, started = binding is not None, time.perf_counter()
        self._model, self._binding, self.signature = model, binding, signature
        validate(options.toDict())
        if binding is not None:
            binding.take_loaded_values()
        host_weights.fetch_everything()
        tensors = host_weights.named_tensors(model)
        groups = {
            name: weight_grouping(name, tensors, setting, options)
            for name, setting in groupings.items()
        }

        self.anchors = Anchors(options)
        with differences.during_capture(signature.arguments):
            traced = trace(model, signature.arguments, options, training, groups, self.anchors)
        program = traced.program
        differences.after_capture(program, traced.loss_marked_by_user)
        proto_file.write_if_asked(program, tensors)

        self.device = Device(ipus_needed(program, options), options)
        optimizer = binding.make_plan(tensors, program.trainable) if binding else None
        buffers = [name for name, t in tensors.items() if not isinstance(t, torch.nn.Parameter)]
        self.plan = make_plan(program, options, optimizer, buffers, self.anchors.modes)
        hyper, loss_scale = binding.initial_values(optimizer) if binding and optimizer else ([], 1)
        logger.debug("Writing weights from host to IPU memory.")
        self.weights = HostWeights(program, model, getattr(options, "random_seed", None), owner)
        self.executable = Executable(program, self.plan, self.weights.state, hyper, loss_scale)

        self.synthetic = batching.synthetic(signature.arguments.tensors(), options)
        self._changed_inputs = [key.name for key in program.graph.outputs if key.kind == "input"]
        self._outputs = batching.Outputs(traced.result, traced.constants, program, self.plan)
        self._warned_of_strides = False
        self.times: tuple[float, ...] = ()
        self.subject = reporting.subject(options, training, traced.hints)

        if binding and optimizer:
            leading = {name: len(tensors[name]) for name in groups}
            binding.connect(self.executable, optimizer, leading)
        try:
            self.anchors.check(program, binding.state if binding else None)
            if options.connection_type == ConnectionType.Always:
                self.device.attach(self.executable)
            report.start_automatic(self.executable, self.subject)
        except BaseException:
            self.device.release()
            if binding is not None:
                binding.disconnect()
            raise
        self.seconds = time.perf_counter() - started

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """One call, from the arguments of ``forward`` to its result."""
        given = self.signature.tensors(args, kwargs)
        executable, anchors = self.executable, self.anchors
        loss_scale = executable.loss_scale if anchors.in_use else 1.0
        started = time.perf_counter()
        inputs = self.synthetic or [
            x if x.is_contiguous() and not x.requires_grad else self._plain(x) for x in given
        ]
        prepared = time.perf_counter()
        if self._binding is not None and self.weights.sharing.borrowers:
            self.weights.sharing.before_change(training=True)
        try:
            outputs = executable.run(inputs)
            self._note_training()
        except BaseException as error:  # Ctrl-C may follow some updates, or cut the note short.
            self._note_training()
            if isinstance(error, TremulaError):
                raise translate(error) from None
            raise
        computed = time.perf_counter()
        for index in self._changed_inputs:
            if not given[index].is_contiguous() and not self.synthetic:
                given[index].detach().copy_(inputs[index])
        tensors = self._outputs.tensors(outputs)
        if anchors.in_use:
            own = len(tensors) - len(anchors.streamed)
            state = self._binding.state if self._binding else None
            anchors.keep(tensors[own:], executable, state, loss_scale)
            del tensors[own:]
        self.times = (started, prepared, computed, time.perf_counter())
        return self._outputs.result(tensors)

    def _plain(self, tensor: torch.Tensor) -> torch.Tensor:
        """Contiguous, and outside autograd. It is a copy only if it has to be."""
        if not tensor.is_contiguous() and not self._warned_of_strides:
            self._warned_of_strides = True
            logger.warning(
                "At least one input tensor is not contiguous: "
                "non-contiguous tensors will be converted."
            )
        return tensor.detach().contiguous()

    def _note_training(self) -> None:
        if self._binding is not None:
            self.weights.note_training(self._model)
            self._binding.note_update()


def own_options(options: Options | None, training: bool) -> Options:
    """Freeze the user's options, and return a frozen copy with the defaults filled in."""
    if options is None:
        options = Options()
    elif not isinstance(options, Options):
        raise create_error(
            f"Invalid type: 'options' is of type {type(options)} (Expected poptorch.Options)"
        )
    if not training and options.Training.gradient_accumulation != 1:
        message = (
            "You must set poptorch.Options().Training.gradientAccumulation to 1 or leave it as "
            "its default value (1) when running a poptorch.inferenceModel()."
        )
        if options._execution_strategy._kind is Strategy.PIPELINED:
            message += (
                " Use poptorch.Options().deviceIterations to process a sufficient number of "
                "batches each run for pipelined execution instead."
            )
        raise create_error(message)
    options._freeze()
    own = options.clone()
    if own.defaultOutputMode():
        own.outputMode(OutputMode.Final if training else OutputMode.All)
    own._freeze()
    return own
