"""If, Loop and Scan, flattened into straight-line steps."""

from typing import Any

import onnx
import torch
from torch import Tensor

from tremula.onnx._limits import MAX_TRIPS
from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value
from tremula.onnx._operators.common import axis_of, scalar
from tremula.onnx._operators.elementwise import where
from tremula.onnx._table import macro
from tremula.onnx._types import torch_dtype


def _condition(lowering: Lowering, node: Node, value: Value) -> Value:
    if value.dtype != torch.bool or value.tensor.numel() != 1:
        raise ValueError(f"a condition must be one boolean, not {value.dtype}{list(value.shape)}")
    return lowering.emit(lambda _, flag: flag.reshape(()), node, value)


def _select(lowering: Lowering, node: Node, condition: Value, taken: Any, other: Any) -> Any:
    if taken is other:
        return taken
    if isinstance(taken, list) and isinstance(other, list) and len(taken) == len(other):
        return [
            _select(lowering, node, condition, *pair) for pair in zip(taken, other, strict=True)
        ]
    if not isinstance(taken, Value) or not isinstance(other, Value) or taken.shape != other.shape:
        raise lowering.not_static(node, condition, "output shape")
    result = lowering.emit(where, node, condition, taken, other)
    result.narrow = taken.narrow
    return result


@macro("If")
def branch(lowering: Lowering, node: Node, condition: Value) -> tuple[Any, ...]:
    condition = _condition(lowering, node, condition)
    if condition.static:
        chosen = node["then_branch" if condition.python else "else_branch"]
        return tuple(lowering.graph(node, chosen, ()))
    opposite = lowering.emit(lambda _, flag: ~flag, node, condition)
    with lowering.only_if(node, condition):
        taken = lowering.graph(node, node["then_branch"], ())
    with lowering.only_if(node, opposite):
        other = lowering.graph(node, node["else_branch"], ())
    if len(taken) != len(other):
        raise ValueError(f"its branches have {len(taken)} and {len(other)} outputs")
    return tuple(
        _select(lowering, node, condition, *pair) for pair in zip(taken, other, strict=True)
    )


def _stack(
    lowering: Lowering,
    node: Node,
    items: list[Value],
    info: onnx.ValueInfoProto,
    axis: int = 0,
    join: Any = torch.stack,
) -> Value:
    if items:
        return lowering.emit(lambda _, *tensors: join(tensors, axis), node, *items)
    declared = info.type.tensor_type
    shape = [dim.dim_value for dim in declared.shape.dim]
    shape.insert(axis_of(axis, len(shape) + 1), 0)
    return Value(
        torch.zeros(shape, dtype=torch_dtype(declared.elem_type or onnx.TensorProto.FLOAT))
    )


def _zero_unless(node: Node, condition: Tensor, x: Tensor) -> Tensor:
    return where(node, condition, x, torch.zeros_like(x))


def _too_long() -> ValueError:
    return ValueError(f"it is unrolled, and would pass the limit of {MAX_TRIPS:,} iterations")


@macro("Loop")
def loop(
    lowering: Lowering,
    node: Node,
    trips: Value | None = None,
    condition: Value | None = None,
    *initial: Any,
) -> tuple[Any, ...]:
    body, carried = node["body"], list(initial)
    limit = None if trips is None else scalar(lowering.static(node, trips, "trip count"))
    bounded = limit is not None and limit <= MAX_TRIPS
    if condition is None and not bounded:
        raise _too_long()
    true = lowering.constant(True)
    running = true if condition is None else _condition(lowering, node, condition)
    scanned: list[list[Value]] = [[] for _ in body.output[1 + len(carried) :]]
    # The body gets unmasked values, so that a counter stays static. Only the results are masked.
    final, last_running, index = carried, true, 0
    while (limit is None or index < limit) and (not running.static or running.python):
        if not running.static and not bounded:
            raise lowering.not_static(
                node, running, f"trip count (which has no bound up to {MAX_TRIPS:,})"
            )
        if index == MAX_TRIPS:
            raise _too_long()
        with lowering.only_if(node, running):
            again, *results = lowering.graph(node, body, [lowering.constant(index), true, *carried])
        carried, items = results[: len(carried)], results[len(carried) :]
        if running.static:
            final = carried
        else:
            pairs = zip(carried, final, strict=True)
            final = [_select(lowering, node, running, *pair) for pair in pairs]
            items = [lowering.emit(_zero_unless, node, running, item) for item in items]
        for column, item in zip(scanned, items, strict=True):
            column.append(item)
        last_running, index = running, index + 1
        if condition is not None:  # Without one, ONNX ignores the body's condition.
            again = _condition(lowering, node, again)
            if running.static or (again.static and not again.python):
                running = again
            else:
                running = lowering.emit(lambda _, left, right: left & right, node, running, again)
    if not last_running.static and not lowering.dialect.pad_scan_outputs:
        # Raised only if something reads a scan output.
        error = lowering.not_static(node, last_running, "length of a scan output")
        return (*final, *[error] * len(scanned))
    columns = zip(scanned, body.output[1 + len(carried) :], strict=True)
    return (*final, *(_stack(lowering, node, items, info) for items, info in columns))


def unbind(lowering: Lowering, node: Node, x: Value, axis: int) -> list[Value]:
    """One step for all the slices, so that the backward pass makes one gradient, not many."""
    return list(lowering.emit_all(lambda _, data: data.unbind(axis), node, x))


def unroll_scan(
    lowering: Lowering, node: Node, inputs: list[Value], directions: Any, keep_axes: bool = False
) -> list[Value]:
    """With ``keep_axes``, the body gets slices of size 1, and its results are concatenated."""
    body, count = node["body"], node["num_scan_inputs"]
    if not 0 < count <= len(inputs):
        raise ValueError(f"num_scan_inputs is {count}, but it has {len(inputs)} inputs")
    state, sequences = inputs[:-count], inputs[-count:]
    axes = node.get("scan_input_axes") or [0] * count
    lengths = {x.shape[axis] for x, axis in zip(sequences, axes, strict=True)}
    if len(lengths) > 1:
        raise ValueError(f"its scan inputs have different lengths, {sorted(lengths)}")
    if max(lengths) > MAX_TRIPS:
        raise _too_long()
    if keep_axes:
        axes = [axis_of(axis, len(x.shape)) for x, axis in zip(sequences, axes, strict=True)]
        sequences = [
            lowering.emit(lambda _, data, axis=axis: data.unsqueeze(axis + 1), node, x)
            for x, axis in zip(sequences, axes, strict=True)
        ]
    slices = [
        unbind(lowering, node, x, axis)[:: -1 if backwards else 1]
        for x, axis, backwards in zip(sequences, axes, directions or [0] * count, strict=True)
    ]
    infos = body.output[len(state) :]
    scanned: list[list[Value]] = [[] for _ in infos]
    for items in zip(*slices, strict=True):
        results = lowering.graph(node, body, [*state, *items])
        state = results[: len(state)]
        for column, item in zip(scanned, results[len(state) :], strict=True):
            column.append(item)
    axes = node.get("scan_output_axes") or [0] * len(infos)
    directions = node.get("scan_output_directions") or [0] * len(infos)
    join = torch.cat if keep_axes else torch.stack
    return state + [
        _stack(lowering, node, column[:: -1 if backwards else 1], info, axis, join)
        for column, info, axis, backwards in zip(scanned, infos, axes, directions, strict=True)
    ]


@macro("Scan", since=9)
def scan(lowering: Lowering, node: Node, *inputs: Value) -> tuple[Value, ...]:
    return tuple(unroll_scan(lowering, node, list(inputs), node.get("scan_input_directions")))


@macro("Scan", since=8)
def batched_scan(
    lowering: Lowering, node: Node, lengths: Value | None, *inputs: Value
) -> tuple[Value, ...]:
    """Opset 8 has a batch axis in front, and each sample may have its own length."""
    count, longest = node["num_scan_inputs"], inputs[-1].shape[1]
    sizes = lowering.static(node, lengths, "sequence_lens") if lengths else None
    samples = []
    rows = zip(*(unbind(lowering, node, x, 0) for x in inputs), strict=True)
    for index, sample in enumerate(rows):
        size = sizes[index] if sizes else longest
        cut = [lowering.emit(lambda _, x, size=size: x[:size], node, x) for x in sample[-count:]]
        results = unroll_scan(lowering, node, [*sample[:-count], *cut], node.get("directions"))

        def pad(_: Node, x: Tensor) -> Tensor:
            return torch.cat([x, x.new_zeros(longest - len(x), *x.shape[1:])])

        states = len(inputs) - count
        samples.append(results[:states] + [lowering.emit(pad, node, x) for x in results[states:]])
    columns = zip(zip(*samples, strict=True), node["body"].output, strict=True)
    return tuple(_stack(lowering, node, list(column), info) for column, info in columns)
