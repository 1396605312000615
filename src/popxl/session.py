"""Session: an Ir on a device."""

import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

import popart
from popart._internal import dot, variables
from popart._internal.session import IrSession
from popxl.graph import fronts
from popxl.ir import Ir
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tensor import Constant, HostScalarTensor, Variable
from popxl.utils import _attach, _hardware, _to_device_info, to_numpy
from tremula.runtime import pool

d2hStreamBufferMaps = Mapping[DeviceToHostStream, np.ndarray]
h2dStreamBufferMaps = Mapping[HostToDeviceStream, HostScalarTensor]


class Session:
    """``with session:`` attaches to the device and uploads the variables.

    Leaving the outermost one without an error downloads them, unless ``weights_to_host_on_exit``
    is off. ``device_desc`` is "ipu_hw" for IPUs of the pool, "ipu_model" or "cpu" for the CPU, or
    a ``popart.DeviceInfo``.
    """

    def __init__(
        self,
        ir: Ir,
        device_desc: str | popart.DeviceInfo = "cpu",
        weights_to_host_on_exit: bool = True,
    ) -> None:
        self.ir_ = ir
        self._read_only = [v.id for v in ir._pb_ir.variables() if not v.data.flags.writeable]
        self.weights_to_host_on_exit = weights_to_host_on_exit and not self._read_only
        if not isinstance(device_desc, str):
            self._device = device_desc
        elif system := os.environ.get("POPXL_OFFLINE_DEVICE"):
            self._device = _to_device_info(system, self._get_ipu_count())
        else:
            self._device = _to_device_info(device_desc, self._get_ipu_count(), ir._use_popdist)
        self._was_attached_stack: list[bool | popart.DeviceInfo] = []
        dot.checkpoint(ir._pb_ir, "Final")
        self._pb_session = IrSession(ir._pb_ir, self._device)
        self._inputs = [tensor._stream for tensor in fronts(self._pb_session.inputs)]
        self._outputs = [tensor._stream for tensor in fronts(self._pb_session.outputs)]
        if self.is_attached:
            self.weights_from_host()

    @property
    def ir(self) -> Ir:
        return self.ir_

    @property
    def is_attached(self) -> bool:
        return self._device.isAttached

    def run(
        self, inputs: h2dStreamBufferMaps | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Run the main graph once, on every replica.

        Arrays are ``[num_host_transfers, replicas, *shape]``, without either axis if it is one.
        """
        self._assert_attached_before_runtime()
        given = {s: to_numpy(x, None, downcast_inputs, False) for s, x in (inputs or {}).items()}
        self._validate_run_inputs(given)
        count = self._pb_session.transfers
        arrays = {
            s._stream_tensor._pb_tensor: x[:count] if count > 1 else x for s, x in given.items()
        }
        return dict(zip(self._outputs, self._pb_session.call(arrays).values(), strict=True))

    def run_with_outputs(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        outputs: d2hStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """Like ``run``, into arrays such as those of ``create_host_outputs``."""
        self._assert_attached_before_runtime()
        self._validate_run_outputs(outputs := outputs or {})
        for stream, result in Session.run(self, inputs, downcast_inputs).items():
            target = (
                outputs[stream][: len(result)]
                if self._pb_session.transfers > 1
                else outputs[stream]
            )
            target[...] = result.reshape(target.shape)

    def create_host_outputs(self) -> dict[DeviceToHostStream, np.ndarray]:
        return {
            s: np.zeros(self._full_input_shape(s.shape), s.dtype.as_numpy()) for s in self._outputs
        }

    def expected_inputs(self) -> set[HostToDeviceStream]:
        return set(self._inputs)

    def weights_from_host(self) -> None:
        """Upload every variable."""
        self._assert_attached_before_runtime()
        self._pb_session.weightsFromHost()

    def weights_to_host(self) -> None:
        """Download the variables that runs change."""
        if self._read_only:
            raise RuntimeError(
                f"Weights cannot go to the host: {self._read_only[0]} is a read-only memmap."
            )
        self._assert_attached_before_runtime()
        self._pb_session.weightsToHost()

    def get_tensor_data(self, tensor: Variable | Constant) -> np.ndarray:
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Variable | Constant]) -> dict[Any, np.ndarray]:
        """While attached, the variables are downloaded first if a run has changed them."""
        tensors = list(tensors)
        for tensor in (tensor for tensor in tensors if not isinstance(tensor, Variable | Constant)):
            raise TypeError(
                f"{tensor} is not of type Constant or Variable. Send it with host_store."
            )
        stale = self.is_attached and not self._pb_session.areHostWeightsInSync()
        if stale and any(isinstance(tensor, Variable) for tensor in tensors):
            self.weights_to_host()
        return {
            tensor: variables.on_host(tensor._pb_tensor, self._pb_session.replicas)
            if isinstance(tensor, Variable)
            else tensor._pb_tensor.data.copy()
            for tensor in tensors
        }

    def write_variable_data(self, tensor: Variable, data: Any) -> None:
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, Any]) -> None:
        """Set values on the host. While attached, *every* variable is then uploaded."""
        for tensor, array in [(t, _value_for(t, data)) for t, data in tensors.items()]:
            variables.write(tensor._pb_tensor, array)
        if self.is_attached:
            self.weights_from_host()

    def __enter__(self) -> Self:
        device, attached = self._device, self.is_attached
        offline = device.type is popart.DeviceType.OfflineIpu
        if offline:
            self._set_device(_hardware(device.numIpus))
        self._was_attached_stack.append(device if offline else attached)
        try:
            if not attached:
                _attach(self._device)
                self.weights_from_host()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, exc_type: object, exc_value: object, exc_tb: object) -> None:
        before = self._was_attached_stack.pop()
        if before is True:
            return
        try:
            if exc_type is None and self.weights_to_host_on_exit:
                self.weights_to_host()
        finally:
            self._device.detach()
            if isinstance(before, popart.DeviceInfo):
                self._set_device(before)

    def _set_device(self, device: popart.DeviceInfo) -> None:
        self._device = device
        self._pb_session._setDeviceInfo(device)

    def _get_ipu_count(self) -> int:
        each = (
            max((op.settings.vgraphId or 0 for op in self.ir._pb_ir.running_ops()), default=0) + 1
        )
        return pool.group_size(each * self.ir.instance_replication_factor)

    def _assert_attached_before_runtime(self) -> None:
        if not self.is_attached:
            raise ValueError("Must be attached to device. Make this call inside `with session:`.")

    def _full_input_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._pb_session.host_shape(shape)

    def _validate_run_inputs(self, inputs: Mapping[Any, np.ndarray]) -> None:
        self._validate("input", inputs, self._inputs)

    def _validate_run_outputs(self, outputs: Mapping[Any, np.ndarray]) -> None:
        self._validate("output", outputs, self._outputs)

    def _validate(self, role: str, arrays: Mapping[Any, np.ndarray], streams: list[Stream]) -> None:
        if arrays.keys() != set(streams):
            raise ValueError(
                f"Unexpected/Missing {role}."
                f"\n  Unexpected: {[s for s in arrays if s not in streams]}"
                f"\n  Missing: {[s for s in streams if s not in arrays]}"
            )
        count = self._pb_session.transfers
        for stream, array in arrays.items():
            shape, given = self._full_input_shape(stream.shape), array.shape
            if count > 1 and array.ndim:  # Items beyond the last are not used.
                given = (min(len(array), count), *given[1:])
            if given != shape and [n for n in given if n != 1] != [n for n in shape if n != 1]:
                raise ValueError(
                    f"Shape mismatch for {role} stream {stream.tensor_id}: the array is "
                    f"{array.shape}, but {count} transfers to {self._pb_session.local_replicas} "
                    f"replicas of {stream.shape} make {shape}."
                )
            own = stream.dtype.as_numpy()
            kinds = {own.kind, array.dtype.kind}
            if own != array.dtype and not (kinds <= {"i", "u"} or kinds == {"f"}):
                raise TypeError(
                    f"The {role} stream {stream.tensor_id} is {own}, not {array.dtype}."
                )


def _value_for(tensor: Variable, data: Any) -> np.ndarray:
    if not isinstance(tensor, Variable):
        raise TypeError(f"Tensor {tensor.id} is not of type Variable. It cannot be written.")
    if tensor.retrieval_mode == "all_replicas" and tensor.replica_grouping.group_size > 1:
        raise NotImplementedError(
            f'Copying to tensor {tensor.id} with "all_replicas" retrieval is not supported: '
            "the host has a value for each replica, and uploads one for each group."
        )
    dtype = tensor.dtype.as_numpy()
    if isinstance(data, numbers.Number) and not dtype.names:
        data = np.array(data).astype(dtype)
    array = data if isinstance(data, np.ndarray) else to_numpy(data, downcast=False)
    if array.dtype != dtype:
        raise TypeError(f"The dtype of the input array, {array.dtype}, must be that of {tensor}.")
    if array.shape != tensor.shape_on_host:
        raise ValueError(
            f"The shape of the input array must be {tensor.shape_on_host}, not {array.shape}."
        )
    return array
