"""If, Loop and Scan. A loop is unrolled if it is short, has effects, or its trips differ."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor

from tremula.onnx._limits import MAX_TRIPS
from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value
from tremula.onnx._operators.common import axis_of, scalar
from tremula.onnx._operators.elementwise import where
from tremula.onnx._step import Step
from tremula.onnx._table import macro
from tremula.onnx._types import torch_dtype
from tremula.ops import primitives
from tremula.ops.control import SHORT

Trip = Callable[[list[Value], list[Value]], list[Any] | None]
"""From the carried values and a row of each sequence, to the carried values and the items."""
_SELECTABLE = (torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.bool)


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


def _select_all(
    lowering: Lowering, node: Node, condition: Value, taken: Sequence[Any], other: Sequence[Any]
) -> list[Any]:
    """In one step if possible, so that the engine can skip the side that is not taken."""
    if not taken or not _alike(taken, other) or any(x.dtype not in _SELECTABLE for x in taken):
        return [_select(lowering, node, condition, *xs) for xs in zip(taken, other, strict=True)]

    def select(_: Node, flag: Tensor, *xs: Tensor) -> list[Tensor]:
        return primitives.select(flag, xs[: len(taken)], xs[len(taken) :])

    found = lowering.emit_all(select, node, condition, *taken, *other)
    return [
        a if a is b else x for x, a, b in zip(_narrow_as(found, taken), taken, other, strict=True)
    ]


def _alike(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(
        isinstance(a, Value) and isinstance(b, Value) and (a.shape, a.dtype) == (b.shape, b.dtype)
        for a, b in zip(these, those, strict=True)
    )


def _narrow_as(values: Sequence[Value], models: Sequence[Value]) -> list[Value]:
    for value, model in zip(values, models, strict=True):
        value.narrow = model.narrow
    return list(values)


def _rolled(
    lowering: Lowering,
    node: Node,
    trip: Trip,
    before: Sequence[Any],
    carried: Sequence[Any],
    sequences: Sequence[Value],
) -> list[Value] | None:
    """All remaining trips as one loop, if they can be. The last one made ``carried`` of ``before``.

    A value that is static and changes, such as a counter, may be needed as a shape afterwards.
    """
    trips, count = sequences[0].shape[0], len(carried)
    if lowering.eager or trips <= SHORT or not _alike(before, carried):
        return None
    if any(new.static and new is not old for new, old in zip(carried, before, strict=True)):
        return None
    with lowering.attempt():
        token, *inside = lowering.emit_all(
            lambda _, *xs: primitives.loop_start(xs[:count], xs[count:]),
            node,
            *carried,
            *sequences,
            folds=False,
        )
        inside, first = _narrow_as(inside, [*carried, *sequences]), len(lowering.steps)
        given = [old if old.static else new for old, new in zip(carried, inside, strict=False)]
        results = trip(given, inside[count:])
        if (
            results is None
            or not _alike(results, [*carried, *results[count:]])
            or any(old.static and new is not old for new, old in zip(results, given, strict=False))
            or any(step.node.written or not _is_plain(step) for step in lowering.steps[first:])
        ):
            raise lowering.not_static(node, token, "body")

        def end(_: Node, mark: Tensor, *xs: Tensor) -> list[Tensor]:
            return primitives.loop_end(mark, xs[:count], xs[count:], trips)

        found = _narrow_as(lowering.emit_all(end, node, token, *results), results)
        return [*(a if a.static else b for a, b in zip(given, found, strict=False)), *found[count:]]
    return None


def _is_plain(step: Step) -> bool:
    """Not so random numbers, calls to the host and collectives."""
    return step.row.folds or step.node.op_type in ("Loop", "Scan")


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
    return tuple(_select_all(lowering, node, condition, taken, other))


def _stack(
    lowering: Lowering,
    node: Node,
    items: list[Value],
    info: onnx.ValueInfoProto,
    axis: int = 0,
    join: Any = torch.stack,
    rest: Value | None = None,
    backwards: bool = False,
) -> Value:
    """``rest`` has the items of the later trips, stacked."""

    def with_rest(_: Node, *tensors: Tensor) -> Tensor:
        rows = torch.cat([torch.stack(tensors[:-1]), tensors[-1]])
        merges = join is torch.cat
        at = axis_of(axis, rows.dim() - merges)
        return (rows.flip(0) if backwards else rows).movedim(0, at).flatten(at, at + merges)

    if rest is not None:
        return lowering.emit(with_rest, node, *items, rest)
    items = items[::-1] if backwards else items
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
    rests: Sequence[Value | None] = [None] * len(scanned)

    def trip(values: list[Value], rows: list[Value]) -> list[Any] | None:
        alive, *old = values
        with lowering.only_if(node, alive):
            again, *results = lowering.graph(node, body, [rows[0], true, *old])
        again = true if condition is None else _condition(lowering, node, again)
        if alive.static:  # A condition that follows from the trip's number is static if unrolled.
            return [alive, *results] if again.static and again.python else None
        zeros = [
            lowering.constant(torch.zeros(x.shape, dtype=x.dtype)) for x in results[len(old) :]
        ]
        return _select_all(lowering, node, alive, [again, *results], [alive, *old, *zeros])

    while (limit is None or index < limit) and (not running.static or running.python):
        if not running.static and not bounded:
            raise lowering.not_static(
                node, running, f"trip count (which has no bound up to {MAX_TRIPS:,})"
            )
        if index == MAX_TRIPS:
            raise _too_long()
        with lowering.only_if(node, running):
            again, *results = lowering.graph(node, body, [lowering.constant(index), true, *carried])
        before, carried, items = carried, results[: len(carried)], results[len(carried) :]
        if running.static:
            final = carried
        else:
            final = _select_all(lowering, node, running, carried, final)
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
        if index == 1 and bounded and (not running.static or running.python):
            numbers = [lowering.constant(torch.arange(1, limit or 1))]
            found = _rolled(lowering, node, trip, [running, *before], [running, *final], numbers)
            if found is not None:
                last_running, final, rests = (
                    running,
                    found[1 : 1 + len(final)],
                    found[1 + len(final) :],
                )
                break
    if not last_running.static and not lowering.dialect.pad_scan_outputs:
        # Raised only if something reads a scan output.
        error = lowering.not_static(node, last_running, "length of a scan output")
        return (*final, *[error] * len(scanned))
    columns = zip(scanned, body.output[1 + len(carried) :], rests, strict=True)
    return (*final, *(_stack(lowering, node, xs, info, rest=rest) for xs, info, rest in columns))


def unbind(lowering: Lowering, node: Node, x: Value, axis: int) -> list[Value]:
    """One step for all the slices, so that the backward pass makes one gradient, not many."""
    return list(lowering.emit_all(lambda _, data: data.unbind(axis), node, x))


def _in_order(axis: int, backwards: bool, _: Node, x: Tensor) -> Tensor:
    return x.movedim(axis, 0).flip(0) if backwards else x.movedim(axis, 0)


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
    sequences = [
        lowering.emit(functools.partial(_in_order, axis, backwards), node, x)
        for x, axis, backwards in zip(sequences, axes, directions or [0] * count, strict=True)
    ]
    infos = body.output[len(state) :]
    scanned: list[list[Value]] = [[] for _ in infos]
    rests: Sequence[Value | None] = [None] * len(infos)

    def trip(values: list[Value], rows: Sequence[Value]) -> list[Any]:
        return lowering.graph(node, body, [*values, *rows])

    def unroll(parts: list[Value]) -> None:
        for rows in zip(*(unbind(lowering, node, x, 0) for x in parts), strict=True):
            results = trip(state, rows)
            state[:] = results[: len(state)]
            for column, item in zip(scanned, results[len(state) :], strict=True):
                column.append(item)

    before, later = list(state), [lowering.emit(lambda _, x: x[1:], node, x) for x in sequences]
    unroll([lowering.emit(lambda _, x: x[:1], node, x) for x in sequences])
    if (found := _rolled(lowering, node, trip, before, state, later)) is None:
        unroll(later)
    else:
        state, rests = found[: len(state)], found[len(state) :]
    axes = node.get("scan_output_axes") or [0] * len(infos)
    directions = node.get("scan_output_directions") or [0] * len(infos)
    join = torch.cat if keep_axes else torch.stack
    return state + [
        _stack(lowering, node, column, info, axis, join, rest, backwards)
        for column, info, axis, rest, backwards in zip(
            scanned, infos, axes, rests, directions, strict=True
        )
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
