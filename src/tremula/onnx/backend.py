"""An ``onnx.backend`` that runs models through the engine.

>>> from tremula.onnx import backend
>>> outputs = backend.prepare("model.onnx").run({"x": x})  # doctest: +SKIP
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, defs, helper, numpy_helper
from onnx.backend import base

from tremula.errors import DeviceError, InputError, TremulaError
from tremula.graph import Key
from tremula.onnx._checks import read_checked
from tremula.onnx._errors import ModelError, NotStaticError, raise_together
from tremula.onnx._importer import Graph
from tremula.onnx._inputs import fixed, match_shape, nested, placeholder
from tremula.onnx._loading import load_model, without_data
from tremula.onnx._network import CPU, Network
from tremula.onnx._node import Value
from tremula.onnx._structure import initializers
from tremula.onnx._types import borrowed, to_numpy, type_name
from tremula.plan import Plan, Tuning
from tremula.runtime.executable import Executable
from tremula.runtime.state import State

__all__ = ["Backend", "PreparedModel", "prepare", "run_model", "run_node", "supports_device"]

_KEPT_VERSIONS, _KEPT_COUNTS = 16, 4096
_SMALLEST_SHARED = 256
"""Elements. Each version has its own copy of smaller constants."""
_LARGEST_SETTING = 64
"""Elements of an input that is compiled in because it decides a shape."""

# Seconds, counted from the work and not read from a clock, so that every run switches alike.
_LOST_PER_CALL, _LOST_PER_BYTE, _BUILD_PER_CALL = 3e-5, 2.5e-10, 3e-3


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
    """Runs any shapes at once, node by node, and builds a faster version for those that recur.

    The first version is built when a call has the shapes of the call before. Others are built
    once their shapes have lost as much time as building takes. All share one copy of the weights.

    A small input that decides a shape is compiled in as a constant, as is a sequence, so a new
    value means a new version. ``specialised`` names those found so far.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: onnx.ModelProto,
        device: torch.device,
        outputs: Sequence[str] | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        self._outputs = list(outputs or (info.name for info in model.graph.output))
        self._frozen = read_checked(model, self._outputs)
        stored = initializers(model.graph)
        self._model, self._device = without_data(model, stored), device
        self._plan, self._builds_at_once = Plan(tuning=tuning or Tuning()), tuning is not None
        self._inputs = {info.name: info for info in self._model.graph.input}
        self._required = [name for name in self._inputs if name not in stored]
        self._result = base.namedtupledict("Outputs", self._outputs)
        self._static = self._eager = Network(self._model, self._frozen, self._outputs)
        types = [value.element_type for value in self._frozen.values()]
        types += (info.type.tensor_type.elem_type for info in self._inputs.values())
        widens = device == CPU and not {TensorProto.FLOAT16, TensorProto.BFLOAT16}.isdisjoint(types)
        if widens or device != CPU:
            self._eager = replace(self._static, device=device, widens=widens)
        self._state, self._shared = State({}), dict[Value, str]()
        self._versions: OrderedDict[Hashable, tuple[Graph, Executable]] = OrderedDict()
        self._unpaid: OrderedDict[Hashable, float] = OrderedDict()
        self._lock = threading.Lock()
        self.specialised: set[str] = set()
        self.obstacle: NotStaticError | None = None
        """Why no more versions are built: the model has shapes that depend on its data."""

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays by name or in the model's order. Index the result either way."""
        if kwargs:
            raise TypeError(f"run() has no option {next(iter(kwargs))!r}.")
        arrays = self._named(inputs)
        with self._lock:
            key = self._key(arrays)
            if key not in self._versions and self._is_due(key):
                try:
                    key = self._build(arrays)
                except NotStaticError as error:
                    self.obstacle = error.with_traceback(None)
            if key in self._versions:
                return self._result(*self._execute(key, arrays))
            return self._result(*self._interpret(key, arrays))

    def build(self, inputs: Any) -> None:
        """Builds the version for these inputs' shapes now, or raises ``NotStaticError``."""
        arrays = self._named(inputs)
        with self._lock:
            if self._key(arrays) not in self._versions:
                self._build(arrays)

    def _named(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            inputs = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(inputs) != len(self._required):
                raise InputError(f"Got {len(inputs)} arrays for the inputs {self._required}.")
            inputs = dict(zip(self._required, inputs, strict=True))
        arrays, faults = {}, list[TremulaError]()
        for name, data in inputs.items():
            if name not in self._inputs:
                raise InputError(f"There is no input {name!r}. The inputs are {self._required}.")
            try:
                arrays[name] = _as_arrays(data, self._inputs[name].type, name)
            except InputError as error:
                faults.append(error)
        raise_together(faults)
        return arrays

    def _key(self, arrays: Mapping[str, Any]) -> Hashable:
        return frozenset(
            (name, _signature(data, name in self.specialised)) for name, data in arrays.items()
        )

    def _is_due(self, key: Hashable) -> bool:
        repeats = not self._versions and key == next(reversed(self._unpaid), None)
        paid = self._unpaid.get(key, 1) <= 0
        return self.obstacle is None and (self._builds_at_once or repeats or paid)

    def _values(
        self, arrays: Mapping[str, Any], as_value: Callable[[str, Any], Any]
    ) -> dict[str, Any]:
        values, faults = {}, list[TremulaError]()
        for name, data in arrays.items():
            try:
                if isinstance(data, np.ndarray):
                    match_shape(self._inputs[name], data.shape)
            except ModelError as error:
                faults.append(error)
            values[name] = as_value(name, data)
        raise_together(faults)
        return values

    def _interpret(self, key: Hashable, arrays: Mapping[str, Any]) -> list[Any]:
        with torch.inference_mode(False):
            values = self._values(arrays, lambda name, data: fixed(name, data, borrows=True))
        with torch.inference_mode(), torch.autocast(self._device.type, enabled=False):
            results, work = self._eager.run(values)
        lost = work.calls * _LOST_PER_CALL + work.bytes * _LOST_PER_BYTE
        # A version would have been dropped since, as in decoding, where all lengths come in turn.
        if key in self._unpaid and key not in islice(reversed(self._unpaid), _KEPT_VERSIONS):
            lost = 0
        self._unpaid[key] = self._unpaid.pop(key, work.calls * _BUILD_PER_CALL) - lost
        if len(self._unpaid) > _KEPT_COUNTS:
            self._unpaid.popitem(last=False)
        seen: set[int] = set()

        def owned(x: Value) -> np.ndarray:
            # Weights and inputs are made outside inference mode, and their views stay outside it.
            address = x.tensor.untyped_storage().data_ptr()
            fresh = x.tensor.is_inference() and address not in seen
            seen.add(address)
            array = to_numpy(x.tensor, x.element_type)
            return array if fresh else array.copy()

        return nested(owned, results)

    def _execute(self, key: Hashable, arrays: Mapping[str, Any]) -> list[Any]:
        self._versions.move_to_end(key)
        graph, executable = self._versions[key]
        tensors = iter(executable.run([borrowed(arrays[name]) for name in graph.inputs]))
        return nested(
            lambda x: to_numpy(next(tensors).reshape(x.shape), x.element_type), graph.outputs
        )

    def _build(self, arrays: Mapping[str, Any]) -> Hashable:
        self.specialised |= {n for n, data in arrays.items() if not isinstance(data, np.ndarray)}

        def as_value(name: str, data: Any) -> Any:
            constant = name in self.specialised
            return fixed(name, data) if constant else placeholder(name, data.shape, data.dtype)

        while True:
            try:
                graph = self._static.lower(self._values(arrays, as_value), {})
                break
            except NotStaticError as error:
                sizes = [arrays[name].size for name in error.tensors]
                if not sizes or max(sizes) > _LARGEST_SETTING:
                    raise
                self.specialised.update(error.tensors)
        executable = Executable(self._sharing(graph).capture(), self._plan, self._state)
        executable.attach([self._device])
        key = self._key(arrays)
        self._unpaid.pop(key, None)
        self._versions[key] = graph, executable
        if len(self._versions) > _KEPT_VERSIONS:
            self._versions.popitem(last=False)
        return key

    def _sharing(self, graph: Graph) -> Graph:
        """The graph with its weights in the State, which borrows them."""
        read = (value for step in graph.steps for value in step.operands())
        weights = [x for x in read if x.lasting and x.tensor.numel() >= _SMALLEST_SHARED]
        names = {value: name for name, value in self._frozen.items()}
        for value in weights:
            if value not in self._shared:
                name = self._shared[value] = names.get(value, f"<derived {len(self._shared)}>")
                self._state.borrow({Key("state", name): value.tensor}, steady=True)
        named = {self._shared[value]: value for value in weights}
        state = {name: value.tensor for name, value in named.items()}
        return replace(graph, state=state, named={**graph.named, **named})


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
        name any tensors, and ``tuning``, with which every shape is built at its first call."""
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
