"""Adds an operator to the current graph, and checks its operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import popart
import popxl
from popart._internal import ir as _ir
from popart._internal.ir.base import Function, Meaning
from popxl import dtypes
from popxl.context import get_current_context
from popxl.tensor import Tensor

if TYPE_CHECKING:
    from popxl.graph import Graph

_SUFFIXES = {
    "ReplicatedAllGather": "all_gathered",
    "ReplicatedAllReduce": "all_reduce",
    "ReplicatedReduceScatter": "reduce_scattered",
    "Reshape": "reshaped",
    "Split": "split",
    "Transpose": "T",
}
"""These results are named after their operand, as in the SDK: programs sort tensors by name."""


def check_in_graph(graph: Graph, /, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"The input `{name}` is not a Tensor, but {type(tensor)}: {tensor}.")
        if tensor not in graph:
            raise ValueError(
                f"The input tensor `{name}` is not in the current Graph {graph.name}. Pass "
                f"{tensor.id} in as one of the graph's inputs."
            )


def check_tensor_ipu_and_tile_set(**tensors: Tensor) -> None:
    """Tensors that meet must lie together, as far as their places are settled."""
    places = {name: tensor._pb_tensor.place() for name, tensor in tensors.items()}
    for part, (noun, mover) in enumerate((("IPUs", "ipu_copy"), ("tile sets", "io_tile_copy"))):
        settled = [(name, place[part]) for name, place in places.items() if place[part] is not None]
        for name, place in settled[1:]:
            if place != settled[0][1]:
                raise ValueError(
                    f"The input tensors `{settled[0][0]}` and `{name}` are located on different "
                    f"{noun}: {settled[0][1]} != {place}. Move one with {mover}."
                )


def check_same_type(kind: str, *tensors: Tensor) -> None:
    if all(isinstance(t, Tensor) for t in tensors) and len({t.dtype for t in tensors}) > 1:
        raise popart.popart_exception(
            f"{kind} cannot mix the types of {' and '.join(map(repr, tensors))}. Cast one of them."
        )


def cast_if_needed(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    return t if getattr(t, "dtype", data_type) is data_type else popxl.ops.cast(t, data_type)


def handle_negative_axis(t: Tensor, axis: int) -> int:
    return axis + t.rank if axis < 0 else axis


def convert_optional_float(v: float | None) -> float | None:
    return None if v is None else float(v)


def choice(name: str, value: Any, options: Mapping[Any, Any]) -> Any:
    if value not in options:
        raise ValueError(f"Not a valid {name}: {value}. Must choose from: {', '.join(options)}")
    return options[value]


def add_op(
    kind: str,
    function: Function,
    inputs: Mapping[str, Any],
    types: Sequence[dtypes.dtype] | None = None,
    names: Sequence[str | None] | None = None,
    apart: bool = False,
    **meaning: Any,
) -> Any:
    """An operator that computes ``function(*inputs)``, in PyTorch.

    ``types`` has each output's. By default there is one, of the first input's type. With ``apart``,
    the inputs may lie on different IPUs or tiles. The other keywords are those of ``Meaning``.
    """
    context = get_current_context()
    graph = context.graph
    check_in_graph(graph, **inputs)
    if not apart:
        check_tensor_ipu_and_tile_set(**inputs)
    tensors = [tensor._pb_tensor for tensor in inputs.values()]
    kinds = [own._pb_dtype for own in types or ()] if types is not None else None
    settings = context._get_op_settings(kind)
    op = _ir.op.named(kind)(graph._pb_graph, settings, Meaning(function, **meaning))
    op.infer(tensors, [tensors[0].info.dataType()] if kinds is None else kinds)
    suffix = _SUFFIXES.get(kind.removesuffix("Inplace"))
    name = f"{tensors[0].name}_{suffix}" if suffix else f"{kind.lower()}_out"
    names = names or [name] * len(op.results)
    context._op_created(op.add(tensors, [*map(graph._create_tensor_id, names)]))
    return op


def emit(
    kind: str,
    function: Function,
    inputs: Mapping[str, Any],
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    **settings: Any,
) -> Tensor:
    """``add_op`` for one output, which it returns."""
    types, names = [dtype] if dtype else None, [name] if name else None
    return results_of(add_op(kind, function, inputs, types, names, **settings))[0]


def results_of(op: _ir.Op) -> list[Tensor]:
    return [*map(Tensor._from_pb_tensor, op.getOutputTensors())]


def numbered(name: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{name}_{index}": tensor for index, tensor in enumerate(tensors)}


def with_options(function: Function, inputs: Mapping[str, Any], **options: Any) -> Any:
    """The function and inputs for an operator whose ``options`` may each be a tensor or fixed."""
    tensors = {name: x for name, x in options.items() if isinstance(x, Tensor)}

    def bound(*values: Any) -> Any:
        given = zip(tensors, values[len(inputs) :], strict=True)
        return function(*values[: len(inputs)], **(options | dict(given)))

    return bound, {**inputs, **tensors}
