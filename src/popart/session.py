"""Sessions: a model, compiled for a device."""

import copy
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from popart import _errors as errors
from popart._builder.files import PathLike
from popart._data_flow import DataFlow, InputShapeInfo
from popart._devices import DeviceInfo
from popart._enums import DataType, DeviceType, SyntheticDataMode
from popart._errors import OutOfMemoryException as OutOfMemoryException
from popart._errors import popart_exception, popart_runtime_error, translated
from popart._logging import log
from popart._optimizers import Optimizer
from popart._options import SessionOptions
from popart._patterns import Patterns
from popart._session import anchors, checkpoint, placement, plan, seeds
from popart._session.model import Model, info_of, numpy_type
from popart._session.optimizer import Binding
from popart._session.runner import Runner
from popart._session.weights import HostWeights, read_device, write_device
from popart._step_io import IStepIO, IWeightsIO
from popart._tensor_info import TensorInfo
from tremula import optim
from tremula.onnx import Graph
from tremula.runtime import process_group
from tremula.runtime.executable import Executable
from tremula.runtime.summary import Summary

__all__ = ["InferenceSession", "TrainingSession"]


def _require(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a popart.{kind.__name__}, not {value!r}.")
    return value


class _Session:
    """What inference and training share."""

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
        self._flow = copy.deepcopy(_require("dataFlow", flow, DataFlow))
        self._device = _require("deviceInfo", device, DeviceInfo)
        options = _require("userOptions", options or SessionOptions(), SessionOptions)
        self._options: SessionOptions = copy.deepcopy(options)
        shapes = _require("inputShapeInfo", shapes or InputShapeInfo(), InputShapeInfo)
        _require("patterns", patterns or Patterns(), Patterns)
        self._name = name
        self._prepared = self._loaded = self._has_run = self._weights_sent = False
        plan.check_options(self._options, training=loss is not None)
        self._stored = checkpoint.read(source)
        self._record = checkpoint.record_of(self._stored.model)
        with translated():
            self._model = Model(self._stored.model, shapes, self._options, loss)
            self._translate(optimizer)
        self._executable.rng_state = seeds.state_of(secrets.randbits(64))

    def _translate(self, optimizer: Optimizer | None) -> None:
        model, options, batches = self._model, self._options, self._flow.batchesPerStep()
        wanted = anchors.resolve(self._flow, model, options.accumulationFactor)
        values = [anchor for anchor in wanted if anchor.kind == "tensor"]
        gradients = [anchor for anchor in wanted if anchor.kind in ("gradient", "accumulated")]
        outputs, watched = [a.subject for a in values], [a.subject for a in gradients]
        graph = model.lower(outputs, watched)
        if not graph.steps and not model.training and model.inputs.keys() >= set(outputs):
            raise popart_exception(
                "All operations in the main graph were pruned, nothing to compute"
            )
        infos = {a: info_of(a.name, graph.named[a.subject]) for a in (*values, *gradients)}
        self._place(graph)
        program = model.capture(graph, watched)
        engine_plan = plan.make_plan(options, batches, program.state)
        self._binding = None
        if optimizer is not None:
            automatic = options.automaticLossScalingSettings.enabled
            self._binding = Binding(optimizer, program.trainable, model.initializers, automatic)
            engine_plan = replace(engine_plan, optimizer=self._binding.plan)
        used = model.sources([*outputs, *filter(None, [model.loss])], effects=True)
        self._weights = HostWeights(model, graph.state, used, self._binding)
        infos |= {anchor: self._state_info(anchor) for anchor in wanted if anchor not in infos}
        self._runner = Runner(
            model, program, engine_plan, list(graph.inputs), infos, self._binding, self._weights
        )

    def _place(self, graph: Graph) -> None:
        options, blocks = self._options, self._model.blocks
        blocks |= placement.place(graph, options, plan.ipus_per_replica(options, self._device))
        if options.enablePipelining:
            placement.check_depth(graph, blocks, options, self._flow.batchesPerStep())

    def _state_info(self, anchor: anchors.Anchor) -> TensorInfo:
        assert self._binding is not None
        if anchor.kind == "scalar" or anchor.subject in self._binding.steps:
            return TensorInfo(DataType.FLOAT, ())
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
            ipus = plan.ipus_per_replica(self._options, self._device)
            placement.check_ipus(self._model.blocks, ipus)
            with translated():
                self._build()
            self._prepared = True
            log.info(f"Graph compiled for session {self._name!r}: {self._executable.summary()}")
        offline = self._device.type is DeviceType.OfflineIpu
        if loadEngine and self._options.compileEngine and not offline:
            self.loadEngineAndConnectStreams()

    def _build(self) -> None:
        executable = self._executable
        executable.attach(self._device._real_devices())
        self._weights.add_optimizer_state(executable)
        self._send_weights()
        if executable.plan.tuning.backend == "inductor" and self._options.compileEngine:
            executable.compile()
        if not self._device.isAttached:
            executable.detach()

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

    def run(self, stepio: IStepIO, debugName: str = "") -> None:
        """Run one step: ``batchesPerStep`` batches."""
        if isinstance(stepio, str):
            raise popart_runtime_error(
                f"Program {stepio} not found: a session has one program. For a forward pass "
                "alone, make an InferenceSession with constantWeights off, and copy the weights."
            )
        _require("stepio", stepio, IStepIO)
        if self._device.type is DeviceType.OfflineIpu:
            raise popart_runtime_error("Offline IPU device is not configured for execution")
        if self._model.training and self._executable.program.state and not self._weights_sent:
            raise popart_runtime_error(
                "Must call weightsFromHost before run as the model has initializers and the "
                "session has been created in training mode"
            )
        self._require_prepared("Devicex::run(const IStepIO &)")
        with translated():
            if stepio._interactive:
                self._runner.run_batches_singly()
            self.loadEngineAndConnectStreams()
            if self._is_synthetic:
                self._runner.run_on_synthetic_data(self._options.syntheticDataMode)
            else:
                self._runner.run(stepio)
        self._has_run = True

    @property
    def _is_synthetic(self) -> bool:
        return self._options.syntheticDataMode is not SyntheticDataMode.Off

    def _require_prepared(self, action: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(
                f"Devicex::prepare() must be called before {action} is called."
            )

    # Weights

    def weightsFromHost(self) -> None:
        """Copy the host's weights and optimiser state to the device."""
        self._require_prepared("Devicex::weightsFromHost()")
        with translated():
            self._send_weights()
        self._weights_sent = True

    def _send_weights(self) -> None:
        write_device(self._executable, self._binding, self._weights.tensors)
        self._executable.dynamic_scale = self._record.get("dynamic_scale", (1.0, 0))

    def buffersFromHost(self) -> None:
        """Copy only the ``updatableNamedBuffers`` to the device."""
        self._require_prepared("Devicex::buffersFromHost()")
        buffers = {name: self._weights.get(name) for name in self._options.updatableNamedBuffers}
        if not buffers:
            raise popart_runtime_error("The session option updatableNamedBuffers names no buffer.")
        write_device(self._executable, None, buffers)

    def weightsToHost(self) -> None:
        """Copy the device's weights and optimiser state to the host, for ``readWeights``."""
        self._require_prepared("Devicex::weightsToHost()")
        with translated():
            tensors = self._weights.tensors
            tensors |= read_device(self._executable, self._binding, tensors)
            self._record = checkpoint.make_record(self._executable)

    def readWeights(self, weightsIo: IWeightsIO) -> None:
        """Fill arrays with the host's weights."""
        arrays = _require("weightsIo", weightsIo, IWeightsIO)._arrays
        self._weights.read(arrays, self._executable.plan.total_replicas)

    def writeWeights(self, weightsIo: IWeightsIO) -> None:
        """Set the host's weights. ``weightsFromHost`` then sends them to the device."""
        arrays = _require("weightsIo", weightsIo, IWeightsIO)._arrays
        if self._is_frozen and not arrays.keys() <= set(self._options.updatableNamedBuffers):
            raise popart_runtime_error(
                "Cannot call writeWeights when constantWeights is set. Set `constantWeights` to "
                "False in the `SessionOption`s when initialising the session to enable this "
                "behaviour."
            )
        self._weights.write(arrays)

    def resetHostWeights(
        self,
        modelProtoOrFilename: bytes | PathLike,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        """Set the host's weights from a model. ``weightsFromHost`` then sends them."""
        if self._is_frozen:
            raise popart_runtime_error("Cannot call resetHostWeights when constantWeights is set")
        model = checkpoint.read(modelProtoOrFilename).model
        self._reset(model, ignoreWeightsInModelWithoutCorrespondingHostWeight)

    def _reset(self, model: Any, ignore_unknown: bool) -> None:
        with translated():
            self._weights.reset(model.graph.initializer, ignore_unknown)
        self._record, self._weights_sent = checkpoint.record_of(model), False

    @property
    def _is_frozen(self) -> bool:
        return self._options.constantWeights and not self._model.training

    # Files

    def modelToHost(self, fn: PathLike) -> None:
        """Write the model with the device's weights and optimiser state. It is all or nothing."""
        self.weightsToHost()
        trained = self._model.training and self._weights.tensors
        self._write(fn, self._record if trained else None)

    def _write(self, filename: PathLike, record: dict[str, Any] | None) -> None:
        owners = {}
        if self._binding is not None:
            owners = {name: key[0] for name, key in self._binding.state.items()}
            owners |= self._binding.steps
        tensors = self._weights.tensors
        if self._options.disableOptimizerStateTensorStreams:
            tensors = {name: x for name, x in tensors.items() if name not in owners}
        checkpoint.write(self._stored, filename, tensors, owners, record)

    def updateExternallySavedTensorLocations(self, fromLocation: str, toLocation: str) -> None:
        """Have ``modelToHost`` write the tensors of one external file to another."""
        if os.path.exists(toLocation):
            raise popart_runtime_error(
                f"Updating externally saved tensor location from file '{fromLocation}' to file "
                f"'{toLocation}', but file '{toLocation}' already exists"
            )
        self._stored.relocate(fromLocation, toLocation)

    def compileAndExport(self, filename: PathLike) -> None:
        """Compile into the cache, and write a file for ``loadExecutable``."""
        self._require_exportable()
        self.prepareDevice(loadEngine=False)
        with translated():
            self._executable.compile()
        self.saveExecutable(filename)

    def saveExecutable(
        self, path: PathLike, savePopartMetadata: bool = True, saveVariables: bool = True
    ) -> None:
        """Write the model and the host's weights. Compiled code stays in the cache."""
        self._require_exportable()
        self._require_prepared("saveExecutable()")
        file = Path(path).expanduser()
        file = file / "executable.onnx" if file.is_dir() else file
        file.parent.mkdir(parents=True, exist_ok=True)
        self._write(file, checkpoint.make_record(self._executable) | {"digest": self._digest()})

    def saveVariables(self, path: PathLike) -> None:
        self.saveExecutable(path)

    def loadExecutable(self, filename: PathLike) -> None:
        """Take the weights of a file that a session like this one exported."""
        file = Path(filename).expanduser()
        file = file / "executable.onnx" if file.is_dir() else file
        if not file.is_file():
            raise popart_exception(f"Could not open file {filename}")
        model = checkpoint.read(file).model
        if checkpoint.record_of(model).get("digest") != self._digest():
            raise popart_exception(
                f"{filename} was not exported by a session with this one's graph, inputs and "
                "anchors. To take only its weights, call resetHostWeights."
            )
        self.prepareDevice(loadEngine=False)
        self._reset(model, ignore_unknown=False)
        self._send_weights()

    def _require_exportable(self) -> None:
        if self._device.type not in (DeviceType.Ipu, DeviceType.OfflineIpu):
            raise popart_exception(
                f"Executables for device type {self._device.type} cannot be saved"
            )

    def _digest(self) -> str:
        streams = [*self._runner.inputs.values(), *self._runner.outputs.values()]
        settings = [(s.name, s.dtype.name, s.shape, s.axes) for s in streams]
        return checkpoint.digest(self._model.proto, [self._model.loss, settings])

    # Random numbers

    def setRandomSeed(self, seedValue: int) -> None:
        """Sessions with one seed draw the same numbers. Without this call, the seed is random."""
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
        raise popart_runtime_error("A virtual IPU has no cycle counter. Time run() instead.")

    def getSummaryReport(self, resetProfile: bool = True) -> NoReturn:
        self.getReport()

    def getReport(self) -> NoReturn:
        if not self._prepared:
            raise popart_runtime_error(
                "Session must have been prepared before a report can be fetched"
            )
        raise errors.poplar_exception(
            "Only Poplar writes this report: call summary() for Tremula's. "
            "Profiling is disabled for current device type."
        )

    def getSerializedGraph(self) -> NoReturn:
        raise popart_exception("Tremula has no Poplar graph or PopART IR. Call summary() instead.")

    def getIr(self) -> NoReturn:
        self.getSerializedGraph()

    def _serializeIr(self, format: Any) -> NoReturn:
        self.getSerializedGraph()


class InferenceSession(_Session):
    """Runs a model. Its weights are frozen, unless ``constantWeights`` is turned off."""

    def __init__(
        self,
        fnModel: bytes | PathLike,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name)


class TrainingSession(_Session):
    """Trains a model's floating-point initializers to lower the tensor that ``loss`` names."""

    def __init__(
        self,
        fnModel: bytes | PathLike,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        if not isinstance(loss, str):
            raise TypeError(f"loss must be the name of one tensor, not {loss!r}.")
        settings = inputShapeInfo, patterns, userOptions, name
        optimizer = _require("optimizer", optimizer, Optimizer)
        super().__init__(fnModel, dataFlow, deviceInfo, *settings, loss, optimizer)

    def getTensorIds(self) -> set[str]:
        return self.getAllTensorIds()

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Take new values for those that are not constant. Nothing is compiled again."""
        assert self._binding is not None
        self._binding.replace(_require("optimizer", optimizer, Optimizer))
        with translated():
            self._executable.set_hyper(self._binding.hyper, self._binding.loss_scale)

    def broadcastWeights(self, rootRank: int = 0) -> None:
        """Give every instance the host weights of one. ``weightsFromHost`` then sends them."""
        engine_plan, tensors = self._executable.plan, self._weights.tensors
        if not 0 <= rootRank < engine_plan.processes:
            raise popart_exception(f"rootRank {rootRank} is not one of {engine_plan.processes}.")
        if engine_plan.processes > 1:
            with translated():
                process_group.ensure(engine_plan.process_index, engine_plan.processes)
            for name in sorted(tensors):
                x = tensors[name].clone(memory_format=torch.contiguous_format)
                torch.distributed.broadcast(x, rootRank)
                tensors[name] = x
