"""``PoplarExecutor``: a wrapped model. It translates the SDK's calls and delegates them."""

import functools
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from poptorch import optim
from poptorch._blocks import module_repr
from poptorch._errors import create_error, impossible, require, sdk_errors
from poptorch._executor import archive, timing
from poptorch._executor import user_model as wrapping
from poptorch._executor.arguments import Args, ArgsParser, Signature
from poptorch._executor.compiled import Compiled, own_options
from poptorch._executor.differences import Differences
from poptorch._executor.optimizer_binding import OptimizerBinding
from poptorch._executor.optimizer_state import DeviceState
from poptorch._logging import logger
from poptorch.enums import ConnectionType
from poptorch.options import Options
from tremula import report
from tremula.runtime.executable import Executable
from tremula.runtime.summary import Summary


class PoplarExecutor(timing.Latencies):
    """What ``trainingModel`` and ``inferenceModel`` return. Call it as you would the model.

    It compiles at the first call, and keeps its own copy of the weights from then on. Other
    attributes are the model's.
    """

    def __init__(
        self,
        model: Any,
        options: Options | None,
        training: bool,
        poptorch_version: str | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        user_model: Any = None,
    ) -> None:
        self._compiled: Compiled | None = None
        self._model = model
        self._user_model = model if user_model is None else user_model
        self._training = training
        self._args_parser = ArgsParser(model)
        self._options = own_options(options, training)
        self._offline = self._options.connection_type == ConnectionType.Never
        self._binding: OptimizerBinding | None = None
        self.per_replica_params: dict[str, Any] = {}
        if training:
            if not isinstance(self._user_model, torch.nn.Module):
                raise TypeError(f"Only a torch.nn.Module can be trained, not {type(model)}.")
            if optimizer is None:
                optimizer = optim.SGD(self._user_model.parameters(), lr=0.01)
            self._binding = OptimizerBinding(optimizer, self._options)
            wrapping.wrap(self._user_model, self)
        else:
            require(optimizer is None, "Optimizer should be None for inference")
        self._differences = Differences(model, self._user_model, self._binding)

    @property
    def model(self) -> Any:
        """The model. For inference it is, as in the SDK, the shallow copy that is captured."""
        return self._user_model if self._training else self._model

    @property
    def options(self) -> Options:
        """A frozen copy of the options, with the defaults for this kind of model filled in."""
        return self._options

    # Compiling and running

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile for inputs like these, without running. Unless the back end is ``direct``,
        this builds native code now instead of waiting until it would pay."""
        self._compile_now(self._args_parser(args, kwargs))

    def _compile_now(self, arguments: Args) -> None:
        if self._compiled is not None:
            logger.warning("Call to compile() ignored: the executable is already compiled")
            return
        compiled = self._compile(arguments)
        with sdk_errors():
            compiled.device.compile(compiled.executable)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._offline:
            raise AssertionError(
                "Trying to run a model on an offline device (ConnectionType.Never): "
                "use model.compile(inputs) instead of model(inputs)"
            )
        compiled = self._compiled or self._compile(self._args_parser(args, kwargs))
        if not compiled.device.attached:
            self.attachToDevice()
        if self._binding is None:
            if compiled.weights.behind:
                logger.debug("Implicit copyWeightsToDevice()")
                self.copyWeightsToDevice()
        elif self._binding.out_of_step:
            self._restore_optimizer_state()
        self._differences.before_call(compiled.weights)
        return compiled.run(args, kwargs)

    @sdk_errors()
    def _compile(self, arguments: Args) -> Compiled:
        if self._training and wrapping.trainer_of(self._user_model) is not self:
            wrapping.wrap(self._user_model, self)
        self._compiled = compiled = Compiled(
            self._model,
            Signature(self._args_parser, arguments),
            self._options,
            self._binding,
            self.per_replica_params,
            self._differences,
            owner=self,
        )
        if compiled.device.attached:
            self._restore_optimizer_state()
        return compiled

    def _require_compiled(self) -> Compiled:
        if self._compiled is None:
            raise create_error(
                "Model has not been compiled or has been destroyed. Call it, or compile(), first."
            )
        return self._compiled

    def isCompiled(self) -> bool:
        return self._compiled is not None

    def summary(self) -> Summary:
        """What the engine made of the model: back end, fusion, stages and where state lives."""
        return self._require_compiled().executable.summary()

    @sdk_errors()
    def destroy(self) -> None:
        """Fetch what was trained, free the IPUs and unwrap the model. A call compiles again."""
        if self._compiled is not None:
            self.copyWeightsToHostIfNeeded()
            if self._binding is not None:
                self._binding.disconnect()
            self._compiled.device.release()
            self._compiled = None
        if wrapping.trainer_of(self._user_model) is self:
            wrapping.unwrap(self._user_model)

    # Saving

    def save(
        self, filename: archive.FileName, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Write what ``poptorch.load`` needs or, without the model, ``loadExecutable``."""
        compiled = self._require_compiled()
        inputs, (seed, position) = compiled.signature.arguments, compiled.executable.rng_state
        self.copyWeightsToHostIfNeeded()
        rng_state = (self.rng_state if position else [seed]) if save_rng_state else None
        settings = (self._training, self._options, inputs, self.per_replica_params, rng_state)
        model = (self.model, self._optimizer) if export_model else ()
        archive.write(filename, archive.Archive(*settings, *model))

    def compileAndExport(
        self, filename: archive.FileName, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        """``compile``, then ``save``."""
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: archive.FileName) -> None:
        """Compile this model, with its own weights, for the inputs that the file describes."""
        saved = archive.read(filename, with_model=False)
        archive.check_suits(filename, saved, self._training, self._options)
        self.destroy()
        self._compile_saved(saved)

    def _compile_saved(self, saved: archive.Archive) -> None:
        self.per_replica_params = saved.groups | self.per_replica_params
        self._compile_now(saved.inputs)

    # Looking inside

    @sdk_errors()
    def report(self, folder: str | os.PathLike[str] = ".", calls: int = 2) -> Path:
        """Write an HTML report and a trace, and time the next ``calls`` calls into them."""
        compiled = self._require_compiled()
        return report.start(compiled.executable, compiled.subject, folder, calls)

    def getTensorNames(self) -> list[str]:
        """What ``Options.anchorTensor`` accepts."""
        require(self.isCompiled(), "Model must be compiled before calling getTensorNames")
        compiled = self._require_compiled()
        return compiled.anchors.names(compiled.executable.program, self._optimizer_state)

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        """The last call's value of a tensor given to ``Options.anchorTensor``."""
        return self._require_compiled().anchors.get(short_name)

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """When the last call's tensors began and ended their transfers, by ``perf_counter``."""
        if (compiled := self._compiled) is None:
            return {event: [[]] for event in timing.EVENTS}
        inputs = len(compiled.executable.program.inputs)
        return timing.counters(compiled.times, compiled.plan, inputs, bool(compiled.synthetic))

    def compilationTime(self) -> timedelta:
        """The time spent on capture, transforms and, so far, native code."""
        if self._compiled is None:
            raise create_error("Please compile the model before obtaining compilation time.")
        if not self._options._show_compilation_progress_bar:
            raise create_error(
                "Please set showCompilationProgressBar option to obtain compilation time."
            )
        return timedelta(seconds=self._compiled.seconds + self.summary().compile_seconds)

    cycleCount = impossible("PoplarExecutor.cycleCount")

    def _debugGetPopartIR(self) -> str:
        raise create_error("There is no PopART IR: Tremula compiles the model. See summary().")

    # Weights

    @sdk_errors()
    def copyWeightsToHost(self) -> None:
        """Overwrite the model's weights and buffers with the device's."""
        self._require_compiled().weights.to_host(self._model)

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Fetch what training has changed, as reading a weight does. True if anything had."""
        if self._compiled is None or not self._compiled.weights.stale:
            return False
        self._compiled.weights.fetch_stale()
        return True

    @sdk_errors()
    def copyWeightsToDevice(self) -> None:
        """Overwrite the device's weights and buffers with the model's.

        Training that the host has not yet read is lost, as in the SDK.
        """
        self._require_compiled().weights.to_device(self._model)

    @sdk_errors()
    def copyNamedBuffersToDevice(self) -> None:
        """Copy only the buffers listed in ``Options.updatableNamedBuffers``."""
        weights = self._require_compiled().weights
        names = self._options._Popart.options.get("updatableNamedBuffers")
        if names is None:
            raise create_error(
                "No named buffers marked as updatable via updatableNamedBuffers option"
            )
        weights.to_device(self._model, names)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load into the model and, unlike the model's own method, onto the device too."""
        self.copyWeightsToHostIfNeeded()  # What a partial state leaves out keeps its training.
        result = self._user_model.load_state_dict(state_dict, strict)
        if self.isAttachedToDevice():
            logger.debug("load_state_dict: implicit copyWeightsToDevice()")
            self.copyWeightsToDevice()
        return result

    def _set_grouping(self, name: str, setting: Any) -> None:
        if self._compiled is not None:
            raise create_error("Call replicaGrouping() before the model compiles.")
        self.per_replica_params[name] = setting

    # The optimiser and random numbers

    @sdk_errors()
    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Apply the optimiser's present settings. Call it after each step of a scheduler."""
        if self._binding is None:
            raise create_error("An inferenceModel has no optimiser. Use poptorch.trainingModel.")
        self._binding.set(optimizer)
        if self.isAttachedToDevice():
            self._restore_optimizer_state()

    @sdk_errors()
    def _restore_optimizer_state(self) -> None:
        if self._binding is not None and self._binding.out_of_step:
            if self._binding.has_state:
                self.copyWeightsToHostIfNeeded()
            self._binding.bring_in_step()

    @property
    def rng_state(self) -> list[int]:
        """The seed and the position in its stream. Assign it to repeat or resume a run."""
        executable = self._require_compiled().executable
        logger.debug("Reading random seed. Reading RNG state.")
        return list(executable.rng_state)

    @rng_state.setter
    def rng_state(self, state: Iterable[int]) -> None:
        executable = self._require_compiled().executable
        numbers = [int(number) for number in state]
        if len(numbers) not in (1, 2):
            raise create_error(
                f"rng_state is [seed] or [seed, position], not {len(numbers)} numbers. The state "
                "of IPU hardware cannot be restored: keep only its first number, the seed."
            )
        logger.debug("Setting random seed to: %d", numbers[0])
        if len(numbers) == 2:
            logger.debug("Setting RNG state")
        with sdk_errors():
            executable.rng_state = (numbers[0], sum(numbers[1:]))

    # Devices

    def isAttachedToDevice(self) -> bool:
        return self._compiled is not None and self._compiled.device.attached

    @sdk_errors()
    def attachToDevice(self) -> None:
        """Take IPUs again, and send them the model's weights. A call does this if need be."""
        compiled = self._require_compiled()
        require(not self._offline, "Trying to attach to an offline device (ConnectionType.Never)")
        if compiled.device.attached:
            raise create_error("Device is already attached")
        compiled.device.attach(compiled.executable)
        # The SDK's lines for what virtual IPUs take up again. On a CPU, nothing has to move.
        seed, position = compiled.executable.rng_state
        logger.debug("Setting random seed to: %d. Setting RNG state to: %d", seed, position)
        if isinstance(self._optimizer, optim.Optimizer) and not self._optimizer.ipu_state_is_dirty:
            logger.debug("Writing optimiser state tensors from host to IPU memory.")
        self.copyWeightsToDevice()
        self._restore_optimizer_state()

    @sdk_errors()
    def detachFromDevice(self) -> None:
        """Free the IPUs for another model. Nothing that was trained or compiled is lost."""
        compiled = self._require_compiled()
        if not compiled.device.attached:
            raise create_error("Device is not attached")
        self.copyWeightsToHostIfNeeded()
        # Reading a sharded state needs every process, but one may detach alone.
        if self._binding is not None and compiled.plan.processes == 1:
            self._binding.fetch_state()
        seed, position = compiled.executable.rng_state
        logger.debug("Reading random seed: %d. Reading RNG state: %d", seed, position)
        compiled.device.detach()

    # Private names that libraries built on the SDK read

    @property
    def _executable(self) -> Executable | None:
        return self._compiled.executable if self._compiled else None

    @property
    def _executable_inputs(self) -> Args | None:
        return self._compiled.signature.arguments if self._compiled else None

    @property
    def _optimizer(self) -> Any:
        return self._binding.optimizer if self._binding else None

    @property
    def _optimizer_state(self) -> DeviceState | None:
        return self._binding.state if self._binding else None

    # Standing in for the model

    def __getattr__(self, name: str) -> Any:
        if "_training" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.model, name)
        if isinstance(value, torch.nn.Parameter):
            setter = functools.partial(self._set_grouping, name)
            return wrapping.GroupableParameter.of(value, setter)
        return value

    def __repr__(self) -> str:
        model = self._user_model
        return module_repr(model) if isinstance(model, torch.nn.Module) else repr(model)

    def __getstate__(self) -> dict[str, Any]:
        """Copies hold the model, options and optimiser, and compile again when called."""
        arguments = (self._model, self._options, self._training, None, self._optimizer)
        return {"arguments": (*arguments, self._user_model), "groups": self.per_replica_params}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PoplarExecutor.__init__(self, *state["arguments"])
        self.per_replica_params.update(state["groups"])
