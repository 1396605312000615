"""Bind a graph's inputs, and with them its symbolic dimensions, to static shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper

from tremula.errors import TremulaError
from tremula.onnx._errors import ModelError, collecting, raise_together
from tremula.onnx._node import Value
from tremula.onnx._step import blaming
from tremula.onnx._structure import initializers
from tremula.onnx._types import NARROW, from_numpy, is_shareable, torch_dtype


def placeholder(name: str, shape: Sequence[int], dtype: Any) -> Value:
    """A run-time value. ``dtype`` is PyTorch's, NumPy's or a ``TensorProto.DataType``."""
    with blaming(lambda: f"tensor {name!r}"):
        if isinstance(dtype, torch.dtype):
            return Value(torch.empty(tuple(shape), dtype=dtype, device="meta"), name=name)
        if not isinstance(dtype, int):
            dtype = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        tensor = torch.empty(tuple(shape), dtype=torch_dtype(dtype), device="meta")
        return Value(tensor, dtype if dtype in NARROW else None, name)


def fixed(name: str, data: Any, borrows: bool = False) -> Any:
    """A constant from a tensor or array; a list is a sequence, and None an empty optional."""
    if data is None or isinstance(data, list):
        return data and [fixed(name, item) for item in data]
    if isinstance(data, torch.Tensor):
        return Value(data.detach().clone())
    array = np.asarray(data)
    if borrows and is_shareable(array):
        return Value(torch.from_numpy(array))
    narrow = placeholder(name, array.shape, array.dtype).narrow
    return Value(from_numpy(array), narrow)


def nested(function: Callable[[Any], Any], item: Any) -> Any:
    """Maps over the tensors of sequences, and leaves an empty optional."""
    if isinstance(item, list | tuple):
        return [nested(function, element) for element in item]
    return None if item is None else function(item)


def _declared_shape(info: onnx.ValueInfoProto) -> list[int | str | None] | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in info.type.tensor_type.shape.dim
    ]


def match_shape(info: onnx.ValueInfoProto, shape: Sequence[int]) -> dict[Any, int]:
    """The sizes that an input's shape gives to its symbolic dimensions."""
    declared = _declared_shape(info)
    if declared is None:
        return {}
    pairs = list(zip(declared, shape, strict=False))
    if len(declared) != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        raise ModelError(f"Input {info.name!r} has shape {declared}, not {list(shape)}.")
    # Exporters reuse a symbol for sizes that may differ, so only the operators check them.
    return {dim: size for dim, size in pairs if isinstance(dim, str)}


def bind_inputs(
    graph: onnx.GraphProto, inputs: Mapping[str, Any] | None, constants: Mapping[str, Any]
) -> tuple[dict[str, Value], dict[str, Any]]:
    """The run-time inputs, and a scope with every input. An unbound one fails when read."""
    infos = {info.name: info for info in graph.input}
    stored = initializers(graph)
    if inputs is None:
        inputs = {name: None for name in infos if name not in stored and name not in constants}
    for name in (*inputs, *(name for name in constants if name not in stored)):
        if name not in infos:
            names = [name for name in infos if name not in stored]
            raise ModelError(f"The model has no input {name!r}. Its inputs are {names}.")
    scope: dict[str, Any] = {
        name: ModelError(f"The outputs depend on input {name!r}, which was not given.")
        for name in infos
        if name not in stored
    }
    scope.update((name, fixed(name, data)) for name, data in constants.items())
    symbols: dict[Any, int] = {}
    faults: list[TremulaError] = []
    for name, given in inputs.items():
        if given is not None:
            with collecting(faults):
                symbols |= match_shape(infos[name], getattr(given, "shape", given))
    raise_together(faults)
    variables = {}
    for name, given in inputs.items():
        shape = getattr(given, "shape", given)
        if shape is None:
            declared = _declared_shape(infos[name])
            shape = declared and [symbols.get(dim, dim) for dim in declared]
            if shape is None or not all(isinstance(size, int) for size in shape):
                raise ModelError(f"Input {name!r} has the open shape {shape}. Give its shape.")
        dtype = getattr(given, "dtype", infos[name].type.tensor_type.elem_type)
        variables[name] = placeholder(name, shape, dtype)
    return variables, scope | variables
