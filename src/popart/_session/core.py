"""What inference and training share: translating a model, and running it."""

import copy
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from popart._builder.files import PathLike
from popart._data_flow import DataFlow, InputShapeInfo
from popart._devices import DeviceInfo
from popart._enums import DataType, DeviceType, SyntheticDataMode
from popart._errors import popart_exception, popart_runtime_error, poplar_exception, translated
from popart._logging import log
from popart._optimizers import Optimizer
from popart._options import SessionOptions
from popart._patterns import Patterns
from popart._poplar_only import way_round
from popart._session import anchors, checkpoint, hints, placement, plan, seeds
from popart._session.integers import with_integer_gradients
from popart._session.model import Model, info_of, numpy_type
from popart._session.optimizer import Binding
from popart._session.patterns import check_patterns
from popart._session.rounding import with_rounded_outputs
from popart._session.runner import Runner
from popart._session.weights import HostWeights, write_device
from popart._step_io import IStepIO
from popart._tensor_info import TensorInfo
from tremula import optim, report
from tremula.onnx import Graph
from tremula.runtime.executable import Executable
from tremula.runtime.summary import Summary


def require(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a popart.{kind.__name__}, not {value!r}.")
    return value


def _has_half_gradients(graph: Graph) -> bool:
    return any(x.dtype == torch.float16 for step in graph.steps for x in step.outputs)


class Core:
    def __init__(
        self,
        source: bytes | PathLike,
        flow: DataFlow,
        device: DeviceInfo,
        shapes: InputShapeInfo | None,
        patterns: Patterns | None,
        options: SessionOptions | None,
        name: str,
        loss: str | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        self._flow = copy.deepcopy(require("dataFlow", flow, DataFlow))
        self._device = require("deviceInfo", device, DeviceInfo)
        options = require("userOptions", options or SessionOptions(), SessionOptions)
        self._options: SessionOptions = copy.deepcopy(options)
        shapes = require("inputShapeInfo", shapes or InputShapeInfo(), InputShapeInfo)
        patterns = require("patterns", patterns or Patterns(), Patterns)
        self._name, self._subject = name, hints.subject(name, self._options, patterns)
        self._forward_only: Runner | None = None
        self._prepared = self._loaded = self._has_run = self._weights_sent = False
        self._ipus = plan.ipus_per_replica(self._options, self._device)
        plan.check_options(self._options, loss is not None, self._ipus)
        self._stored = checkpoint.read(source)
        self._record = checkpoint.record_of(self._stored.model)
        with translated():
            self._model = Model(self._stored.model, shapes, self._options, loss)
            self._translate(optimizer, patterns)
        self._executable.rng_state = seeds.state_of(secrets.randbits(64))

    def _translate(self, optimizer: Optimizer | None, patterns: Patterns) -> None:
        model, options, batches = self._model, self._options, self._flow.batchesPerStep()
        try:
            wanted = anchors.resolve(self._flow, model, options.accumulationFactor)
        except popart_exception:  # A fault in the model itself comes first.
            model.lower([name for name in self._flow.anchors() if name in model.tensors])
            raise
        values = [anchor for anchor in wanted if anchor.kind == "tensor"]
        gradients = [anchor for anchor in wanted if anchor.kind in ("gradient", "accumulated")]
        outputs, watched = [a.subject for a in values], [a.subject for a in gradients]
        graph = model.lower(outputs, watched)
        if not graph.steps and not model.training and model.inputs.keys() >= set(outputs):
            raise popart_exception(
                "All operations in the main graph were pruned, nothing to compute"
            )
        infos = {a: info_of(a.name, graph.named[a.subject]) for a in (*values, *gradients)}
        if gradients and model.loss is not None:
            graph = with_integer_gradients(graph, watched, model.loss)
            anchors.check_gradients(gradients, graph, model.loss)
        check_patterns(patterns, graph, model.loss, list(filter(model.is_weight, graph.state)))
        self._place(graph, watched)
        if options.enableStochasticRounding:
            graph = with_rounded_outputs(graph, model.blocks)
        program = model.capture(graph, watched)
        engine_plan = plan.make_plan(options, batches, program.state)
        self._binding = None
        if optimizer is not None:
            model.warn_of_trained_scalars(program.trainable)
            scaling = options.automaticLossScalingSettings
            self._binding = Binding(optimizer, program.trainable, model.initializers, scaling)
            if scaling.enabled and not _has_half_gradients(graph):
                raise popart_exception(
                    "[AutomaticLossScale transform] No tracked gradient tensors of type fp16 were "
                    "found."
                )
            engine_plan = replace(engine_plan, optimizer=self._binding.plan)
        used = model.sources([*outputs, *filter(None, [model.loss])])
        self._weights = HostWeights(model, graph.state, used, self._binding)
        infos |= {anchor: self._state_info(anchor) for anchor in wanted if anchor not in infos}
        self._runner = Runner(
            model, program, engine_plan, list(graph.inputs), infos, self._binding, self._weights
        )

    def _place(self, graph: Graph, watched: Sequence[str]) -> None:
        options, blocks = self._options, self._model.blocks
        blocks |= placement.place(graph, options, self._ipus)
        if options.enablePipelining:
            placement.check_depth(graph, blocks, watched, options, self._flow.batchesPerStep())

    def _state_info(self, anchor: anchors.Anchor) -> TensorInfo:
        assert self._binding is not None
        if anchor.kind == "scalar" or anchor.subject in self._binding.steps:
            half = anchor.kind == "scalar" and anchor.name.endswith("16")
            return TensorInfo(DataType.FLOAT16 if half else DataType.FLOAT, ())
        weight, slot = self._binding.state.get(anchor.subject, (anchor.subject, None))
        if weight not in self._model.initializers:
            raise anchors.unknown(anchor.name, self._model)
        x, rule = self._weights.get(weight), self._binding.plan.rule
        dtype = x.dtype
        if slot is not None:
            group = next(group for group in self._binding.plan.groups if weight in group.weights)
            dtype = optim.implementation(rule).slots(rule, group)[slot].dtype or dtype
        return TensorInfo(numpy_type(dtype), x.shape[weight in self._model.groups :])

    @property
    def _executable(self) -> Executable:
        return self._runner.executable

    # What the session is

    @property
    def dataFlow(self) -> DataFlow:
        return copy.deepcopy(self._flow)

    @property
    def replicationFactor(self) -> int:
        return self._executable.plan.replicas

    @property
    def accumulationFactor(self) -> int:
        return self._executable.plan.accumulation

    def getInfo(self, id: str) -> TensorInfo:
        """A tensor's type and shape, for one micro-batch on one replica."""
        if stream := self._runner.outputs.get(id):
            return TensorInfo(stream.dtype, stream.shape)
        if id in self._model.tensors:
            with translated():
                return self._model.info(id)
        if id not in self._weights.tensors:
            raise popart_runtime_error(f"TensorId {id} does not exist")
        x = self._weights.tensors[id]
        return TensorInfo(numpy_type(x.dtype), x.shape)

    def hasInfo(self, id: str) -> bool:
        return id in self.getAllTensorIds()

    def getAllTensorIds(self) -> set[str]:
        """The tensors of the main graph, the anchors, and the optimiser's state."""
        return {*self._model.tensors, *self._runner.outputs, *self._weights.tensors}

    def summary(self) -> Summary:
        """Tremula's own: the back end, fusion, stages, and where each tensor is kept."""
        self._require_prepared("summary()")
        return self._executable.summary()

    def report(self, folder: PathLike = ".", calls: int = 2) -> Path:
        """Tremula's own: write an HTML report and a trace, and time the next runs into them."""
        self._require_prepared("report()")
        with translated():
            return report.start(self._executable, self._subject, folder, calls)

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        """Arrays of ``[batches, accumulation, replicas]`` values, less the axes of size one."""
        streams = self._runner.outputs
        return {
            name: np.zeros([*(n for n in s.axes if n != 1), *s.shape], s.dtype)
            for name, s in sorted(streams.items())
        }

    # Running

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Build the model for the device and, with ``loadEngine``, attach to it."""
        if not self._prepared:
            hints.check_engine_options(self._options)
            placement.check_ipus(self._model.blocks, self._ipus)
            with translated():
                self._build()
            self._prepared = True
            log.info(f"Graph compiled for session {self._name!r}: {self._executable.summary()}")
        offline = self._device.type is DeviceType.OfflineIpu
        if loadEngine and self._options.compileEngine and not offline:
            self.loadEngineAndConnectStreams()

    def _build(self) -> None:
        executable = self._executable
        executable.attach(self._device._real_devices(executable.ipus))
        self._weights.add_optimizer_state(executable)
        self._send_weights()
        report.start_automatic(executable, self._subject)
        if executable.plan.tuning.backend == "inductor" and self._options.compileEngine:
            executable.compile()
        if not self._device.isAttached:
            executable.detach()

    def _send_weights(self) -> None:
        write_device(self._executable, self._binding, self._weights.tensors)
        # As in the SDK, the first period of automatic loss scaling ends with the first update.
        fresh = 1.0, self._options.automaticLossScalingSettings.updatePeriod - 1
        self._executable.dynamic_scale = self._record.get("dynamic_scale", fresh)

    def loadEngineAndConnectStreams(self) -> None:
        if self._device.type is DeviceType.OfflineIpu:
            raise popart_runtime_error("Trying to load an engine on an offline device")
        if not self._prepared or not self._options.compileEngine:
            raise popart_runtime_error(
                "Trying to load an engine but no compiled engine. Did you forget to call "
                "prepareDevice(), or turn compileEngine off?"
            )
        self._device._load(self._executable)
        if not self._loaded:
            log.info(f"Engine loaded for session {self._name!r} on {self._device}")
        self._loaded = True

    def run(self, *args: Any, **kwargs: Any) -> None:
        """``run(stepio, debugName="")`` runs one step: ``batchesPerStep`` batches.

        A first argument ``"implicitPipeliningFwdOnly"`` leaves out the training.
        """
        if not args or not isinstance(args[0], str):
            args = (kwargs.pop("programHandle", None), *args)
        self._run(*args, **kwargs)

    def _run(self, program: str | None, stepio: IStepIO, debugName: str = "") -> None:
        exists = self._options.createImplicitPipeliningFwdOnlyProgram
        if program is not None and not (exists and program == "implicitPipeliningFwdOnly"):
            raise popart_runtime_error(f"[Devicex::run] Program {program} not found.")
        require("stepio", stepio, IStepIO)
        if self._device.type is DeviceType.OfflineIpu:
            raise popart_runtime_error("Offline IPU device is not configured for execution")
        if self._model.training and self._executable.program.state and not self._weights_sent:
            raise popart_runtime_error(
                "Must call weightsFromHost before run as the model has initializers and the "
                "session has been created in training mode"
            )
        self._require_prepared("Devicex::run(const IStepIO &)")
        with translated():
            runner = self._runner if program is None else self._forward_only_runner()
            if stepio._interactive:
                runner.run_batches_singly()
            self.loadEngineAndConnectStreams()
            self._device._load(runner.executable)
            if self._is_synthetic:
                runner.run_on_synthetic_data(self._options.syntheticDataMode)
            else:
                runner.run(stepio)
            self._executable.rng_state = runner.executable.rng_state
        self._has_run = True

    def _forward_only_runner(self) -> Runner:
        runner = self._forward_only = self._forward_only or self._runner.without_training()
        runner.executable.write_state(self._executable.read_state())
        runner.executable.rng_state = self._executable.rng_state
        return runner

    @property
    def _is_synthetic(self) -> bool:
        return self._options.syntheticDataMode is not SyntheticDataMode.Off

    def _require_prepared(self, action: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(
                f"Devicex::prepare() must be called before {action} is called."
            )

    # Random numbers

    def setRandomSeed(self, seedValue: int) -> None:
        """Sessions with one seed draw the same numbers. Without this call, the seed is random."""
        if self._options.enableStochasticRounding or seeds.draws(self._executable.program):
            self._require_prepared("Devicex::setRandomSeedFromHost(uint64_t)")
        self._executable.rng_state = seeds.state_of(seedValue)

    def getRandomSeed(self) -> int:
        """The seed that would make the numbers from here on."""
        self._require_prepared("Devicex::getRandomSeedToHost()")
        return seeds.seed_of(self._executable.rng_state)

    def getRNGState(self) -> list[int]:
        self._require_rng_access("get", "Devicex::getRngStateToHost")
        return [] if self._is_synthetic else seeds.to_words(self._executable.rng_state)

    def setRNGState(self, rngValue: Sequence[int]) -> None:
        self._require_rng_access("set", "Devicex::setRngStateFromHost")
        if not self._is_synthetic:
            self._executable.rng_state = seeds.from_words(rngValue)

    def _require_rng_access(self, verb: str, action: str) -> None:
        if not self._options.enableLoadAndOffloadRNGState:
            raise popart_runtime_error(
                f"Trying to {verb} the RNG state, but the session option "
                "enableLoadAndOffloadRNGState must be set to True."
            )
        self._require_prepared(action)

    # What needs Poplar

    def getCycleCount(self, id: str = "") -> NoReturn:
        if not self._has_run:
            raise popart_runtime_error("Must call run before getCycleCount.")
        if not self._options.instrumentWithHardwareCycleCounter:
            raise popart_runtime_error(
                "SessionOption 'instrumentWithHardwareCycleCounter' must be set to true in order "
                "to measure cycle count"
            )
        raise popart_runtime_error(way_round("getCycleCount"))

    def getSummaryReport(self, resetProfile: bool = True) -> NoReturn:
        self.getReport()

    def getReport(self) -> NoReturn:
        if not self._prepared:
            raise popart_runtime_error(
                "Session must have been prepared before a report can be fetched"
            )
        raise poplar_exception(
            f"{way_round('getReport')} Profiling is disabled for current device type."
        )

    def getSerializedGraph(self) -> NoReturn:
        raise popart_exception(way_round("getIr"))

    def getIr(self) -> NoReturn:
        self.getSerializedGraph()

    def _serializeIr(self, format: Any) -> NoReturn:
        self.getSerializedGraph()
