"""From a model, its options and one call's arguments to an executable and its surroundings."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from poptorch._errors import create_error
from poptorch._executor import host_weights, reporting
from poptorch._executor.anchors import Anchors
from poptorch._executor.arguments import Args, ArgsParser
from poptorch._executor.batching import Inputs, Outputs
from poptorch._executor.devices import Device
from poptorch._executor.host_weights import HostWeights
from poptorch._executor.optimizer_binding import OptimizerBinding
from poptorch._executor.plan import ipus_needed, make_plan, weight_grouping
from poptorch._executor.tracing import trace
from poptorch._logging import logger
from poptorch._options.validation import validate
from poptorch.enums import ConnectionType, OutputMode
from poptorch.options import Options
from tremula import report
from tremula.plan import Plan, Strategy
from tremula.runtime.executable import Executable
from tremula.runtime.state import State


@dataclass(frozen=True)
class Compiled:
    """Everything that ``destroy()`` throws away."""

    executable: Executable
    plan: Plan
    device: Device
    weights: HostWeights
    inputs: Inputs
    outputs: Outputs
    anchors: Anchors
    seconds: float
    subject: report.Subject


def compile_model(
    model: Any,
    parser: ArgsParser,
    arguments: Args,
    options: Options,
    binding: OptimizerBinding | None,
    groupings: Mapping[str, Any],
    owner: Any,
) -> Compiled:
    """For training if there is a ``binding``. A failure leaves no IPU taken."""
    training, started = binding is not None, time.perf_counter()
    validate(options.toDict())
    if binding is not None:
        binding.take_loaded_values()
    host_weights.fetch_everything()
    tensors = host_weights.named_tensors(model)
    groups = {
        name: weight_grouping(name, tensors, setting, options)
        for name, setting in groupings.items()
    }
    anchors = Anchors(options)
    traced = trace(model, arguments, options, training, groups, anchors)
    program = traced.program
    device = Device(ipus_needed(program, options), options)
    optimizer = binding.make_plan(tensors, program.trainable) if binding else None
    buffers = [name for name, t in tensors.items() if not isinstance(t, torch.nn.Parameter)]
    plan = make_plan(program, options, optimizer, buffers, anchors.modes)
    hyper, loss_scale = binding.initial_values(optimizer) if binding and optimizer else ([], 1)
    logger.debug("Writing weights from host to IPU memory.")
    state = State({n: tensors[n] for n in program.state}, getattr(options, "random_seed", None))
    executable = Executable(program, plan, state, hyper, loss_scale)
    inputs = Inputs(parser, arguments, program, options)
    subject = reporting.subject(options, training, traced.hints)
    if binding and optimizer:
        binding.connect(executable, optimizer, {name: len(tensors[name]) for name in groups})
    try:
        anchors.check(program, binding.state if binding else None)
        if options.connection_type == ConnectionType.Always:
            device.attach(executable)
        report.start_automatic(executable, subject)
    except BaseException:
        device.release()
        if binding is not None:
            binding.disconnect()
        raise
    return Compiled(
        executable,
        plan,
        device,
        HostWeights(executable, program, owner),
        inputs,
        Outputs(traced.result, traced.constants, program, plan),
        anchors,
        time.perf_counter() - started,
        subject,
    )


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
