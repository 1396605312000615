"""An ``onnx.backend`` that runs models through the engine.

>>> from tremula.onnx import backend
>>> outputs = backend.prepare("model.onnx").run({"x": x})  # doctest: +SKIP
"""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import defs, helper, numpy_helper
from onnx.backend import base

from tremula.errors import DeviceError, InputError
from tremula.onnx._errors import NotStaticError
from tremula.onnx._importer import Graph, check_model, lower
from tremula.onnx._loading import load_model
from tremula.onnx._structure import initializers
from tremula.onnx._types import from_numpy, to_numpy, type_name
from tremula.plan import Plan, Tuning
from tremula.runtime.executable import Executable
from tremula.runtime.state import State

__all__ = ["Backend", "PreparedModel", "prepare", "run_model", "run_node", "supports_device"]

_KEPT_VERSIONS = 16


def _signature(data: Any, with_values: bool) -> Hashable:
    if not isinstance(data, np.ndarray):
        return None if data is None else tuple(_signature(item, True) for item in data)
    return data.shape, data.dtype, data.tobytes() if with_values else None


def _as_arrays(data: Any, declared: onnx.TypeProto, name: str) -> Any:
    if declared.HasField("optional_type"):
        return None if data is None else _as_arrays(data, declared.optional_type.elem_type, name)
    if declared.HasField("sequence_type"):
        return [_as_arrays(item, declared.sequence_type.elem_type, name) for item in data]
    array = numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)
    element = declared.tensor_type.elem_type
    if element and array.dtype != helper.tensor_dtype_to_np_dtype(element):
        raise InputError(
            f"Input {name!r} has type {type_name(element)}, not {array.dtype}. "
            "Convert the array with astype()."
        )
    return array


class PreparedModel(base.BackendRep):
    """Compiles for each set of input shapes on first use, and keeps the latest versions.

    An input that decides a shape is compiled in as a constant, as is a sequence, so a new
    value means a new version. ``specialised`` names those found so far.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        device: torch.device,
        outputs: Sequence[str] | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        check_model(model)
        self._model, self._device = model, device
        self._plan = Plan(tuning=tuning or Tuning())
        self._types = {info.name: info.type for info in model.graph.input}
        stored = initializers(model.graph)
        self._required = [name for name in self._types if name not in stored]
        self._outputs = list(outputs or (info.name for info in model.graph.output))
        self._result = base.namedtupledict("Outputs", self._outputs)
        self._versions: OrderedDict[Hashable, tuple[Graph, Executable]] = OrderedDict()
        self.specialised: set[str] = set()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays by name or in the model's order. Index the result either way."""
        if kwargs:
            raise TypeError(f"run() has no option {next(iter(kwargs))!r}.")
        arrays = self._named(inputs)
        if self._key(arrays) not in self._versions:
            self._compile(arrays)
        key = self._key(arrays)
        self._versions.move_to_end(key)
        graph, executable = self._versions[key]
        tensors = iter(executable.run([from_numpy(arrays[name]) for name in graph.inputs]))

        def collect(value: Any) -> Any:
            if value is None or isinstance(value, list):
                return value and [collect(item) for item in value]
            return to_numpy(next(tensors).reshape(value.shape), value.element_type)

        return self._result(*map(collect, graph.outputs))

    def _named(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            inputs = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(inputs) != len(self._required):
                raise InputError(f"Got {len(inputs)} arrays for the inputs {self._required}.")
            inputs = dict(zip(self._required, inputs, strict=True))
        for name in inputs:
            if name not in self._types:
                raise InputError(f"There is no input {name!r}. The inputs are {self._required}.")
        return {name: _as_arrays(data, self._types[name], name) for name, data in inputs.items()}

    def _key(self, arrays: Mapping[str, Any]) -> Hashable:
        return frozenset(
            (name, _signature(data, name in self.specialised)) for name, data in arrays.items()
        )

    def _compile(self, arrays: Mapping[str, Any]) -> None:
        self.specialised |= {n for n, data in arrays.items() if not isinstance(data, np.ndarray)}
        while True:
            constants = {name: data for name, data in arrays.items() if name in self.specialised}
            variables = {name: data for name, data in arrays.items() if name not in constants}
            try:
                graph = lower(self._model, variables, self._outputs, constants=constants)
                break
            except NotStaticError as error:
                if not error.tensors:
                    raise
                self.specialised.update(error.tensors)
        executable = Executable(graph.capture(), self._plan, State({}))
        executable.attach([self._device])
        self._versions[self._key(arrays)] = graph, executable
        if len(self._versions) > _KEPT_VERSIONS:
            self._versions.popitem(last=False)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, index = device.upper().partition(":")
        if kind == "CUDA" and (not index or index.isdecimal()):
            return int(index or 0) < torch.cuda.device_count()
        return kind == "CPU"

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """``model`` is a ModelProto, bytes or a path. The options are ``outputs``, which may
        name any tensors, and ``tuning``."""
        if not cls.supports_device(device):
            raise DeviceError(f"There is no device {device!r}. Use 'CPU', or 'CUDA:N' for a GPU.")
        name = "cpu" if device.upper().startswith("CPU") else device.lower()
        return PreparedModel(load_model(model), torch.device(name), **kwargs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, at ``opset_version`` or else the newest. Output types are inferred."""
        opset = helper.make_opsetid(
            node.domain, kwargs.pop("opset_version", defs.onnx_opset_version())
        )
        names = [name for name in node.input if name]
        arrays = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        graph = helper.make_graph(
            [node],
            "node",
            [onnx.ValueInfoProto(name=name) for name in arrays],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
