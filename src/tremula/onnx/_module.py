"""An ONNX file as a ``torch.nn.Module``, and back."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from onnx.backend.base import namedtupledict
from torch import Tensor, nn

from tremula.capture import is_capturing
from tremula.errors import CaptureError, InputError, TremulaError, user_source
from tremula.onnx._checks import check_memory, read_checked
from tremula.onnx._errors import ModelError, NotStaticError, collecting, raise_together
from tremula.onnx._inputs import match_shape, nested, placeholder
from tremula.onnx._loading import Source, load_model, without_data
from tremula.onnx._modes import WITH_MODES
from tremula.onnx._network import CPU, Network
from tremula.onnx._node import Value
from tremula.onnx._parameters import can_train, statistics_of, weights_of
from tremula.onnx._saving import save_model
from tremula.onnx._structure import initializers
from tremula.onnx._types import to_numpy, torch_dtype

_LARGEST_FILE = 2**31 - 2**26
"""Bytes of weights. Protocol Buffers allow 2 GiB, and the graph needs some."""
_SMALLEST_EXTERNAL = 1024
"""Elements. Tools read small tensors, such as shapes, only from the model itself."""


class Weights(nn.Module):
    """The initializers whose names have one prefix, up to a dot."""


class Module(nn.Module):
    """An ONNX graph whose weights are parameters. ``load`` makes one.

    Attributes:
        input_names: ``forward`` takes these in order, or by keyword.
        output_names: One output is returned as it is. Several come as a tuple that can also be
            indexed by name.
        paths: The name in the module of each initializer that is a parameter or a buffer. It is
            the initializer's own, unless PyTorch does not allow that.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        outputs: Sequence[str] | None = None,
        trainable: Collection[str] | None = None,
    ) -> None:
        super().__init__()
        for option, names in (("outputs", outputs), ("trainable", trainable)):
            if isinstance(names, str):
                raise TypeError(f"{option} is a list of names, such as [{names!r}].")
        graph = model.graph
        self.output_names = tuple(outputs or (info.name for info in graph.output))
        stored = read_checked(model, self.output_names)
        given = initializers(graph)
        self.input_names = tuple(info.name for info in graph.input if info.name not in given)
        if trainable is None:
            trainable = weights_of(model, stored, self.output_names)
        if wrong := [x for x in trainable if x not in stored or not can_train(stored[x])]:
            raise ModelError(
                f"{wrong} cannot be trained. Name floating-point initializers that the outputs use."
            )
        state: dict[str, Tensor] = {x: stored[x].tensor for x in statistics_of(model, stored)}
        state |= {name: nn.Parameter(stored[name].tensor) for name in trainable}
        self._model = without_data(model, state)
        self._frozen = {name: value for name, value in stored.items() if name not in state}
        self._types = {name: tensor.dtype for name, tensor in state.items()}
        self._networks: dict[tuple[torch.device, bool], Network] = {}
        self.paths: dict[str, str] = {}
        self.paths.update(
            (name, _register(self, name, state[name])) for name in stored if name in state
        )
        self.eval()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_networks": {}}

    def __repr__(self) -> str:
        count = sum(weight.numel() for weight in self.parameters())
        inputs, outputs = list(self.input_names), list(self.output_names)
        return f"{type(self).__name__}({inputs} -> {outputs}, {count:,} weights)"

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        inputs_by_name, state = self._checked(inputs, named), self._state()
        for name, tensor in state.items():
            if tensor.dtype != self._types[name]:
                raise InputError(
                    f"{name!r} has become {tensor.dtype}, but the graph computes with "
                    f"{self._types[name]}. For mixed precision, use torch.autocast."
                )
        run = self._captured if is_capturing() else self._eager
        outputs = run(inputs_by_name, state)
        return outputs[0] if len(outputs) == 1 else _outputs_type(self.output_names)(*outputs)

    def _checked(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        names = list(self.input_names)
        if len(inputs) > len(names):
            raise TypeError(f"The model takes the inputs {names}, but got {len(inputs)} values.")
        if wrong := [name for name in named if name not in names[len(inputs) :]]:
            raise TypeError(f"{wrong} are unknown or given twice. The model's inputs are {names}.")
        given = {**dict(zip(names, inputs, strict=False)), **named}
        faults: list[TremulaError] = []
        for info in self._model.graph.input:
            if info.name in given and info.type.WhichOneof("value") in ("tensor_type", None):
                with collecting(faults):
                    _check_tensor(info, given[info.name])
        raise_together(faults)
        return given

    def _state(self) -> dict[str, Any]:
        return {
            name: functools.reduce(getattr, path.split("."), self)
            for name, path in self.paths.items()
        }

    def _network(self, device: torch.device) -> Network:
        key = device, self.training
        if key not in self._networks:
            with torch.inference_mode(False):
                self._networks[key] = Network(
                    self._model, self._frozen, self.output_names, device, WITH_MODES, self.training
                )
        return self._networks[key]

    def _eager(self, inputs: Mapping[str, Any], state: Mapping[str, Tensor]) -> list[Any]:
        tensors = (x for x in (*state.values(), *inputs.values()) if isinstance(x, Tensor))
        values = {name: nested(Value, item) for name, item in inputs.items()}
        values |= {name: Value(tensor, name=name) for name, tensor in state.items()}
        results, _ = self._network(next((x.device for x in tensors), CPU)).run(values)
        return nested(
            lambda value: value.tensor.clone() if value.lasting else value.tensor, results
        )

    def _captured(self, inputs: Mapping[str, Any], state: Mapping[str, Tensor]) -> list[Any]:
        if not all(isinstance(item, Tensor) for item in inputs.values()):
            raise CaptureError("A compiled ONNX model takes only tensors.", user_source())
        forms = [{n: (n, x.shape, x.dtype) for n, x in part.items()} for part in (inputs, state)]

        def lower() -> Any:
            values = ({name: placeholder(*form) for name, form in x.items()} for x in forms)
            graph = self._network(CPU).lower(*values)
            check_memory(graph.inputs, graph.steps)
            return graph

        try:
            with ThreadPoolExecutor(1) as thread:  # Where none of the capture's modes is active.
                graph = thread.submit(lower).result()
        except NotStaticError as error:
            raise CaptureError(str(error), user_source()) from error
        tensors = iter(graph.run(state, [inputs[name] for name in graph.inputs]))
        return nested(lambda _: next(tensors), graph.outputs)


def _check_tensor(info: onnx.ValueInfoProto, item: Any) -> None:
    if not isinstance(item, Tensor):
        raise TypeError(f"Input {info.name!r} must be a torch.Tensor, not {type(item).__name__}.")
    element = info.type.tensor_type.elem_type
    if element and item.dtype != torch_dtype(element):
        raise InputError(
            f"Input {info.name!r} has type {torch_dtype(element)}, not {item.dtype}. "
            "Convert the tensor with to()."
        )
    match_shape(info, item.shape)


@functools.cache
def _outputs_type(names: tuple[str, ...]) -> Any:
    return namedtupledict("Outputs", names)


def _register(owner: nn.Module, name: str, tensor: Tensor) -> str:
    """Puts a tensor where its dotted name leads, adding ``_`` to each part that is taken."""
    *folders, last = (part or "_" for part in name.split("."))
    path = []
    for part in folders:
        while hasattr(owner, part) and not isinstance(getattr(owner, part), Weights):
            part += "_"
        if not hasattr(owner, part):
            owner.add_module(part, Weights())
        owner = getattr(owner, part)
        path.append(part)
    while hasattr(owner, last):
        last += "_"
    if isinstance(tensor, nn.Parameter):
        owner.register_parameter(last, tensor)
    else:
        owner.register_buffer(last, tensor)
    return ".".join([*path, last])


def load(
    source: Source,
    *,
    outputs: Sequence[str] | None = None,
    trainable: Collection[str] | None = None,
) -> Module:
    """An ONNX model as a module, in evaluation mode.

    Args:
        source: A path, serialised bytes or a ``ModelProto``.
        outputs: Any tensors of the main graph, to return in place of the declared outputs.
        trainable: The initializers that become parameters. By default, they are those that are
            used as weights.
    """
    return Module(load_model(source), outputs, trainable)


def save(module: Module, path: str | os.PathLike[str], *, external_data: bool = False) -> None:
    """Writes the graph that was loaded, with the module's present weights.

    A failure leaves the earlier file whole. With ``external_data``, or if the model is too large
    for one file, the weights go beside it, in ``path`` + ``.data``.
    """
    if not isinstance(module, Module):
        raise TypeError(f"save() takes a module that load() made, not {type(module).__name__}.")
    model, state = onnx.ModelProto(), module._state()
    model.CopyFrom(module._model)
    tensors = model.graph.initializer
    for sparse in list(model.graph.sparse_initializer):
        if sparse.values.name in state:  # Training has filled in its zeros.
            tensors.add(
                name=sparse.values.name, data_type=sparse.values.data_type, dims=sparse.dims
            )
            model.graph.sparse_initializer.remove(sparse)
    for tensor in tensors:
        if (weight := state.get(tensor.name)) is not None:
            if list(weight.shape) != list(tensor.dims):
                raise ModelError(
                    f"{tensor.name!r} has the shape {list(tensor.dims)} in the graph, but has "
                    f"become {list(weight.shape)}."
                )
            tensor.raw_data = numpy_helper.tobytes_little_endian(to_numpy(weight, tensor.data_type))
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no folder {target.parent}.")
    groups = {}
    if external_data or sum(len(tensor.raw_data) for tensor in tensors) > _LARGEST_FILE:
        large = [x for x in tensors if math.prod(x.dims) >= _SMALLEST_EXTERNAL and x.raw_data]
        groups = {target.with_name(f"{target.name}.data"): large}
    save_model(model, target, groups)
