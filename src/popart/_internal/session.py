"""Runs an Ir. It has the methods of ``InferenceSession`` that PopXL's programs use."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from popart._devices import DeviceInfo
from popart._enums import DeviceType
from popart._errors import (
    popart_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
    translated,
)
from popart._internal import variables
from popart._internal.ir import Ir, Tensor
from popart._internal.lowering import lower
from popart._internal.types import HOST_TYPES, from_host, to_host
from popart._logging import log
from popart._step_io import IStepIO, PyWeightsIO, Stream
from tremula.errors import InputError
from tremula.graph import Key
from tremula.plan import Location, Plan
from tremula.runtime import mesh
from tremula.runtime.executable import Executable
from tremula.runtime.state import State

_HARDWARE = (DeviceType.Ipu, DeviceType.OfflineIpu)


class IrSession:
    def __init__(self, ir: Ir, deviceInfo: DeviceInfo) -> None:
        options = ir.options
        self._ir, self._device, self._made_for = ir, deviceInfo, deviceInfo
        self.replicas = options.getGlobalReplicationFactor()
        self.local_replicas = options.replicatedGraphCount if options.enableReplicatedGraphs else 1
        self.transfers = ir.host_transfers
        with translated():
            self._lowered = lower(ir, self.replicas)
            self._plan = self._make_plan()
        self.inputs, self.outputs = self._lowered.inputs, self._lowered.outputs
        self.executable: Executable | None = None
        self._in_sync = ir.prepared = True

    def _make_plan(self) -> Plan:
        options, local = self._ir.options, self.local_replicas
        offset = options.globalReplicaOffset if self.replicas > local else 0
        index, processes = mesh.place_of_process(local, self.replicas, offset)
        tuning = options.Tremula._tuning()
        # Beside a CPU, all memory is the host's already.
        remote = self._lowered.remote if self._device._real_devices(1)[0].type != "cpu" else ()
        return Plan(
            replicas=local,
            processes=processes,
            process_index=index,
            check_floats=options.enableFloatingPointChecks,
            weight_location=Location(exceptions=tuple((n, Location(True)) for n in remote)),
            tuning=replace(tuning, cache_dir=options.cachePath)
            if options.enableEngineCaching
            else tuning,
        )

    def prepareDevice(self, loadEngine: bool = True) -> None:
        if loadEngine:
            self.weightsFromHost()

    def setEngineIsLoaded(self, loaded: bool) -> None:
        """A device that detaches has unloaded its executables already."""

    def _setDeviceInfo(self, device: DeviceInfo) -> None:
        self._device = device

    def _check_device(self) -> None:
        old, new = self._made_for, self._device
        alike = old.type == new.type or {old.type, new.type} <= {*_HARDWARE}
        if not alike or new.numIpus < old.numIpus:
            raise popart_exception(f"The session was made for {old}, and cannot run on {new}.")

    def weightsFromHost(self) -> None:
        self._check_device()
        log.debug(f"Writing weights from host, {len(self._lowered.uploads)} in all.")
        program = self._lowered.program
        weights = {
            name: variables.to_device(
                variable, program.state[name].shape, program.groups.get(name), self.replicas
            )
            for name, variable in self._lowered.uploads.items()
        }
        with translated():
            if self.executable is None:
                self.executable = Executable(program, self._plan, State(weights))
            else:
                self.executable.write_state(weights)
        self._device._load(self.executable)
        self._in_sync = True

    def weightsToHost(self) -> None:
        if self.executable is not None:
            with translated():
                for variable, name in self._lowered.downloads.items():
                    x = self.executable.state.read(Key("state", name))
                    variables.from_device(variable, x, self.replicas)
        self._in_sync = True
        log.debug("Writing weights to host complete.")

    copyDeviceWeightsToHost = weightsToHost

    def areHostWeightsInSync(self) -> bool:
        return self._in_sync

    def writeWeights(self, weights: PyWeightsIO) -> None:
        pairs = [(self._variable(id), data) for id, data in weights._arrays.items()]
        for variable, data in pairs:
            if (data.size, data.dtype) != (variable.data.size, variable.data.dtype):
                raise popart_runtime_error(
                    f"{variable.id} is {variable.data.dtype}{list(variable.data.shape)}, so it "
                    f"cannot take {data.dtype}{list(data.shape)}."
                )
        for variable, data in pairs:
            variables.write(variable, data.reshape(variable.data.shape))

    def readWeights(self, weights: PyWeightsIO) -> None:
        for id, array in weights._arrays.items():
            array[...] = variables.on_host(self._variable(id), self.replicas).reshape(array.shape)

    def _variable(self, id: str) -> Tensor:
        tensor = self._ir.getMainGraph().getTensor(id)
        if tensor.kind != "Variable":
            raise popart_runtime_error(f"{id} is not a variable.")
        return tensor

    def host_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of a stream's array. An axis of transfers or replicas is left out if there is one."""
        return (*(size for size in (self.transfers, self.local_replicas) if size > 1), *shape)

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        streams = map(self._stream, self.outputs)
        return {s.name: np.zeros(self.host_shape(s.shape), s.dtype) for s in streams}

    def _stream(self, tensor: Tensor) -> Stream:
        dtype, axes = HOST_TYPES[tensor.info.dataType()], (self.transfers, 1, self.local_replicas)
        return Stream(tensor.id, dtype, tuple(tensor.info.shape()), axes)

    def run(self, stepio: IStepIO) -> None:
        inputs, outputs = ({t: self._stream(t) for t in ts} for ts in (self.inputs, self.outputs))
        stepio._check(*({s.name: s for s in own.values()} for own in (inputs, outputs)), ())  # type: ignore[call-arg]
        results = self.call({t: stepio._read(s, s.count) for t, s in inputs.items()})
        for tensor, stream in outputs.items():
            stepio._write(stream, results[tensor].reshape(stream.count, stream.size))

    def call(self, inputs: Mapping[Tensor, np.ndarray]) -> dict[Tensor, np.ndarray]:
        """Each array has the elements of ``[transfers, replicas, ...]``."""
        if self.executable is None:
            raise popart_runtime_error("Call weightsFromHost() before run().")
        self._device._load(self.executable)
        grid = self.transfers, self.local_replicas
        given = [
            from_host(inputs[t], t.info.dataType()).reshape(*grid, t.info.nelms()).transpose(0, 1)
            for t in self.inputs
        ]
        try:
            results = self.executable.run(given)
        except InputError as error:
            raise poplar_application_runtime_error(str(error)) from error
        self._in_sync = False
        return {t: self._delivered(t, x) for t, x in zip(self.outputs, results, strict=False)}

    def _delivered(self, stream: Tensor, x: torch.Tensor) -> np.ndarray:
        shape = self.host_shape(tuple(stream.info.shape()))
        return to_host(x[0, 0].transpose(0, 1).contiguous().view(shape), stream.info.dataType())
