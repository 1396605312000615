"""Loops and branches, recorded as straight-line code so that every transform applies.

A loop's body is recorded once, between two marks. Both sides of a branch are recorded, and one is
selected; a *guard* keeps the other from failing, writing or calling the host, because micro-batches
that run side by side may each take another. ``transforms/nesting.py`` makes nodes of both.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch.functional import bind_arguments
from tremula._torch.tracing import (
    TorchDispatchMode,
    Tracer,
    current_tracer,
    is_fake,
    mutated_arguments,
    storage_id,
)
from tremula.errors import CaptureError, user_source
from tremula.graph import map_operands, tensors_in, value
from tremula.ops.harmless import harmless
from tremula.ops.primitives import primitives
from tremula.ops.random_bits import is_random

aten = torch.ops.aten
MAX_TRIPS = 10_000
"""The most iterations that one loop is unrolled to."""
SHORT = 16
"""A loop of no more trips is unrolled, which lets its trips be fused."""
Body = Callable[..., Tensor | Sequence[Tensor]]

_guard: ContextVar[Tensor | None] = ContextVar("guard", default=None)


def guard() -> Tensor | None:
    """Whether the branch being captured is taken, as a boolean scalar; None outside one."""
    return _guard.get()


class _Guarded(TorchDispatchMode):
    """Unless ``taken``, operators get harmless indices, and their writes are undone."""

    def __init__(self, taken: Tensor) -> None:
        super().__init__()
        self._taken = taken
        self._own: dict[int, Tensor] = {}  # By storage, the tensors made inside the branch.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        arguments = bind_arguments(op, args, kwargs)
        written = mutated_arguments(op, args, kwargs)
        if op is aten.native_batch_norm.default and arguments["training"]:
            written = list(tensors_in((arguments["running_mean"], arguments["running_var"])))
        before = [(x, x.clone()) for x in written if is_fake(x) and storage_id(x) not in self._own]
        safe = [harmless(op, arguments, name, self._taken) for name in [*arguments][: len(args)]]
        result = op(*safe, **{name: harmless(op, arguments, name, self._taken) for name in kwargs})
        for tensor, old in before:
            tensor.copy_(torch.where(self._taken, tensor, old))
        if not written and not op.is_view:
            operands = {storage_id(x) for x in tensors_in((args, kwargs))}
            self._own |= {s: x for x in tensors_in(result) if (s := storage_id(x)) not in operands}
        return result


@contextlib.contextmanager
def only_if(condition: Tensor) -> Iterator[None]:
    """What is captured inside fails, writes and calls the host only where ``condition`` holds."""
    outer = _guard.get()
    token = _guard.set(condition if outer is None else outer & condition)
    try:
        with _Guarded(condition):
            yield
    finally:
        _guard.reset(token)


def _run(body: Body, inputs: Sequence[Tensor], what: str) -> list[Tensor]:
    results = body(*inputs)
    tensors = list(results) if isinstance(results, list | tuple) else [results]
    if not all(isinstance(x, Tensor) for x in tensors):
        raise CaptureError(
            f"{what} must return a tensor or a list of tensors, not {results!r}.", user_source()
        )
    return tensors  # type: ignore[return-value]


def _copies(inputs: Sequence[Any]) -> list[Any]:
    return [x.clone() if isinstance(x, Tensor) else x for x in inputs]


def _shapes(tensors: Sequence[Tensor]) -> list[list[int]]:
    return [list(x.shape) for x in tensors]


def for_loop(count: int, body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Feed ``body`` its own results ``count`` times, starting from copies of ``inputs``."""
    if count < 0:
        raise CaptureError(f"A loop's count cannot be negative, but is {count:,}.", user_source())

    def trip(carried: Sequence[Tensor]) -> list[Tensor]:
        results = _run(body, carried, "A loop's body")
        if len(results) != len(inputs):
            raise CaptureError(
                f"A loop's body takes {len(inputs)} tensors, so it must return as many, not "
                f"{len(results)}. Return the unchanged ones too.",
                user_source(),
            )
        return results

    carried, tracer = _copies(inputs), current_tracer()
    if tracer is not None and inputs and count > SHORT:
        carried, first = _spelt(tracer, trip, carried)
        carried, second = _spelt(tracer, trip, carried)
        count -= 2
        if first is not None and first == second:
            token, *carried, _ = primitives.loop_start(carried, [torch.empty(count, 0)])
            return primitives.loop_end(token, trip(carried), [], count)
        if count + 2 > MAX_TRIPS:
            raise CaptureError(
                "This loop's body draws random numbers, calls the host, changes a buffer, or "
                "differs from one trip to the next. So it is unrolled, and its count must be from "
                f"0 to {MAX_TRIPS:,}, not {count + 2:,}. Call the model several times instead.",
                user_source(),
            )
    for _ in range(count):
        carried = trip(carried)
    return carried


def _spelt(
    tracer: Tracer, trip: Callable[[list[Tensor]], list[Tensor]], given: list[Tensor]
) -> tuple[list[Tensor], object]:
    """One trip's results, and what is equal for trips that do the same. None if it has effects."""
    given = _copies(given)
    names: dict[fx.Node, Any] = {tracer.node(x): ("carried", i) for i, x in enumerate(given)}
    node, own = tracer.node(given[-1]), {storage_id(x) for x in given}
    results = trip(given)
    spelling: list[object] = [[(x.shape, x.dtype) for x in xs] for xs in (given, results)]
    while (node := node.next).op == "call_function":
        op: Any = node.target
        if op is not operator.getitem:
            written = mutated_arguments(op, *map_operands(node, value))
            if _has_effects(op) or not own.issuperset(map(storage_id, written)):
                return results, None
            read = {storage_id(x) for n in node.all_input_nodes for x in tensors_in(value(n))}
            own |= {storage_id(x) for x in tensors_in(value(node))} - read
        spelling.append((op, fx.map_arg((node.args, node.kwargs), lambda x: names.get(x, x))))
        names[node] = ("made", len(names))
    return results, [*spelling, [names.get(tracer.node(x), id(x)) for x in results]]


def _has_effects(op: Any) -> bool:
    pure = ("loop_start", "loop_end", "select", "batch_norm", "recurrence")
    if op.namespace == "aten":
        return is_random(op)
    return all(op is not getattr(primitives, name).default for name in pure)


def cond(
    condition: Tensor,
    then_body: Body,
    then_inputs: Sequence[Tensor],
    else_body: Body,
    else_inputs: Sequence[Tensor],
) -> list[Tensor]:
    """The results of one of two functions, each of which gets copies of its inputs."""
    if condition.numel() != 1:
        raise CaptureError(
            f"A condition must be one value, but has shape {list(condition.shape)}. Reduce it "
            "with any() or all(), or choose element by element with torch.where().",
            user_source(),
        )
    if current_tracer() is None:
        body, inputs = (then_body, then_inputs) if condition else (else_body, else_inputs)
        return _run(body, _copies(inputs), "A branch")
    taken = condition.reshape(()) != 0
    then_inputs, else_inputs = _copies(then_inputs), _copies(else_inputs)
    with only_if(taken):
        first = _run(then_body, then_inputs, "A branch")
    with only_if(~taken):
        second = _run(else_body, else_inputs, "A branch")
    if _shapes(first) != _shapes(second):
        raise CaptureError(
            f"Both branches must return the same shapes, but one returns {_shapes(first)} and "
            f"the other {_shapes(second)}. Pad the smaller results.",
            user_source(),
        )
    types = [torch.result_type(*pair) for pair in zip(first, second, strict=True)]
    sides = ([x.to(dtype) for x, dtype in zip(xs, types, strict=True)] for xs in (first, second))
    return primitives.select(taken, *sides) if types else []
