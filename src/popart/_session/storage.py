"""How a session's weights move between the device, the host and files."""

import os
from pathlib import Path
from typing import Any

import onnx

from popart._builder.files import PathLike
from popart._enums import DeviceType
from popart._errors import popart_exception, popart_runtime_error, translated
from popart._session import checkpoint
from popart._session.core import Core, require
from popart._session.weights import read_device, write_device
from popart._step_io import IWeightsIO


class Session(Core):
    def weightsFromHost(self) -> None:
        """Copy the host's weights and optimiser state to the device."""
        self._require_prepared("Devicex::weightsFromHost()")
        with translated():
            self._send_weights()
        self._weights_sent = True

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
        arrays = require("weightsIo", weightsIo, IWeightsIO)._arrays
        self._weights.read(arrays, self._executable.plan.total_replicas)

    def writeWeights(self, weightsIo: IWeightsIO) -> None:
        """Set the host's weights. ``weightsFromHost`` then sends them to the device."""
        arrays = require("weightsIo", weightsIo, IWeightsIO)._arrays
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

    def _reset(self, model: onnx.ModelProto, ignore_unknown: bool) -> None:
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
