"""Lowers loops and branches: each body is vectorised and differentiated once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tremula._torch.tracing import Tracer, active_tracer
from tremula.graph import Graph, Key, Spec
from tremula.kernels.elementwise.storage import is_dense
from tremula.ops import recurrence
from tremula.ops.control import SHORT
from tremula.transforms.calls import Form, Passes, laid_out_as
from tremula.transforms.control import Branch, Loop
from tremula.transforms.lanes import Laned, Value, like, unwrap

if TYPE_CHECKING:
    from tremula.transforms.lower import Lowering

Function = Callable[["Lowering", list[Value]], Sequence[Value]]


def _of_graph(graph: Graph) -> Function:
    return lambda inner, xs: list(inner.run(graph, lambda key: xs[key.name]).values())


def lower_loop(lowering: Lowering, op: Loop, operands: Sequence[Value]) -> list[Value]:
    return scan(lowering, _of_graph(op.body), operands, op.carried, op.sequences)


def scan(
    lowering: Lowering, body: Function, operands: Sequence[Value], carried: int, sequences: int
) -> list[Value]:
    """``operands`` are as ``Loop`` has them. Returns the carried values, then the stacked ones."""
    lanes, rows = lowering.lanes, range(carried, carried + sequences)
    learns = any(Form.of(x).differentiated for x in operands)

    def settled(x: Value) -> Value:
        """A carried value has one form in all trips, whatever it starts as."""
        return Laned(lanes.spread(x).contiguous()) if lanes.count > 1 else unwrap(x).contiguous()

    def trips_first(x: Value) -> Value:
        return Laned(x.tensor.transpose(0, 1)) if isinstance(x, Laned) else x

    def trip(inner: Lowering, values: list[Value]) -> list[Value]:
        results = body(inner, values)
        return [*map(settled, results[:carried]), *results[carried:]]

    given = [settled(x) if i < carried else _dense(x) for i, x in enumerate(operands)]
    forms = [Form.of(x, weight=i >= rows.stop) for i, x in enumerate(given)]
    for i in range(carried):
        forms[i] = forms[i]._replace(
            differentiated=learns and forms[i].spec.dtype.is_floating_point
        )
    for i in rows:
        given[i] = like(given[i], unwrap(trips_first(given[i])).contiguous())
        forms[i] = forms[i]._replace(spec=_row(unwrap(given[i])))
    passes = lowering.passes(trip, forms, copies=len(unwrap(given[carried])))
    found = _Scanned.apply(passes, carried, sequences, *map(unwrap, given))
    results = [form.wrap(x) for form, x in zip(passes.results, found, strict=True)]
    return [*results[:carried], *map(trips_first, results[carried:])]


def _dense(x: Value) -> Value:
    """Routines pass each other no broadcast tensors, nor any with gaps."""
    return x if is_dense(unwrap(x)) else like(x, unwrap(x).contiguous())


def _row(x: Tensor) -> Spec:
    return Spec(tuple(x.shape[1:]), x.dtype) if x.is_contiguous() else Spec.of(x[0])


def _traced(function: Callable[[list[Tensor]], Sequence[Tensor]], specs: Sequence[Spec]) -> Graph:
    tracer = Tracer(active_tracer().device)
    with tracer.active(gradients=False):
        results = function([tracer.input(Key("operand", i), s) for i, s in enumerate(specs)])
        return tracer.finish({Key("result", i): x for i, x in enumerate(results)})


def _loop(
    trip: Callable[[list[Tensor], dict[Key, Tensor]], Sequence[Tensor]],
    carried: Sequence[Tensor],
    sequences: Mapping[Key, Tensor],
    shared: Mapping[Key, Tensor],
    trips: int,
    reverse: bool,
) -> list[Tensor]:
    """Record a Loop. ``trip`` takes the carried values, and the rows and shared ones by key."""
    count, keys = len(carried), [*sequences, *shared]
    specs = [*map(Spec.of, carried), *map(_row, sequences.values()), *map(Spec.of, shared.values())]
    body = _traced(lambda xs: trip(xs[:count], dict(zip(keys, xs[count:], strict=True))), specs)
    op = Loop(body, count, len(sequences), trips, reverse)
    return op([*carried, *sequences.values(), *shared.values()])


class _Scanned(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, passes: Passes, count: int, sequences: int, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        keys = [form.key(i) for i, form in enumerate(passes.operands)]
        rows = {keys[i]: operands[i] for i in range(count, count + sequences)}
        shared = {keys[i]: operands[i] for i in range(count + sequences, len(keys))}
        outputs = [Key("output", i) for i in range(len(passes.results))]
        made = [*keys[:count], *passes.forward.graph.outputs]
        kept = [key for key in made if key in passes.backward.graph.inputs]

        def trip(carried: list[Tensor], given: dict[Key, Tensor]) -> list[Tensor]:
            given |= dict(zip(keys, carried, strict=False))
            given |= passes.forward.on(given)
            return [given[key] for key in (*outputs, *kept)]

        trips = len(operands[count])
        found = _loop(trip, operands[:count], rows, shared, trips, reverse=False)
        results, stash = found[: len(outputs)], dict(zip(kept, found[len(outputs) :], strict=True))
        context.saved = passes, count, trips, rows | stash, shared
        pairs = zip(results, passes.results, strict=True)
        context.mark_non_differentiable(*(x for x, form in pairs if not form.differentiated))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        passes, count, trips, rows, shared = context.saved
        forms, graph = passes.operands, passes.backward.graph
        learning = [i for i in range(len(forms)) if Key("gradient", i) in graph.outputs]
        chained = [i for i in range(count) if forms[i].differentiated]
        summed = [i for i in learning if forms[i].key(i) in shared]
        stacked = [i for i in learning if i >= count and i not in summed]
        rows = rows | {
            Key("cotangent", i): cotangents[i].contiguous() for i in range(count, len(cotangents))
        }

        def trip(carried: list[Tensor], given: dict[Key, Tensor]) -> list[Tensor]:
            given |= {Key("cotangent", i): x for i, x in zip(chained, carried, strict=False)}
            for i, form in enumerate(passes.results):
                if (key := Key("cotangent", i)) in given:
                    given[key] = laid_out_as(form.spec, given[key])
            found = {key.name: x for key, x in passes.backward.on(given).items()}
            before = dict(zip([*chained, *summed], carried, strict=True))
            return [
                *(found[i] if i in found else torch.zeros_like(before[i]) for i in chained),
                *(before[i] + found[i] for i in summed),
                *(found[i] for i in stacked),
            ]

        carried = [cotangents[i].contiguous() for i in chained]
        carried += [torch.zeros_like(shared[forms[i].key(i)]) for i in summed]
        rows, read = ({k: x for k, x in xs.items() if k in graph.inputs} for xs in (rows, shared))
        results = _loop(trip, carried, rows, read, trips, reverse=True)
        gradients = dict(zip([*chained, *summed, *stacked], results, strict=True))
        return None, None, None, *map(gradients.get, range(len(forms)))


def lower_branch(lowering: Lowering, op: Branch, operands: Sequence[Value]) -> list[Value]:
    lanes, (flag, *values) = lowering.lanes, operands
    if isinstance(flag, Laned):  # Each lane may take another side.
        return lower_select(lowering, flag, *(_of_graph(g)(lowering, values) for g in op.sides))

    def side(graph: Graph) -> Function:
        def run(inner: Lowering, xs: list[Value]) -> list[Value]:
            return [lanes.wrap(lanes.spread(x).contiguous()) for x in _of_graph(graph)(inner, xs)]

        return run

    values = list(map(_dense, values))
    forms = [Form.of(x) for x in values]
    sides = [lowering.passes(side(graph), forms) for graph in op.sides]
    found = _Branched.apply(sides, flag, *map(unwrap, values))
    return [form.wrap(x) for form, x in zip(sides[0].results, found, strict=True)]


def lower_select(
    lowering: Lowering, flag: Value, then: Sequence[Value], otherwise: Sequence[Value]
) -> list[Value]:
    return [lowering.lanes.map(torch.where, flag, *xs) for xs in zip(then, otherwise, strict=True)]


class _Branched(torch.autograd.Function):
    """The sides would stash different things, so the backward pass runs its side again."""

    @staticmethod
    def forward(
        context: Any, sides: Sequence[Passes], flag: Tensor, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        def side(passes: Passes, xs: list[Tensor]) -> list[Tensor]:
            made = _forward(passes, xs)
            return [made[Key("output", i)] for i in range(len(passes.results))]

        context.saved = sides, flag, operands
        results = _branch(side, sides, flag, operands)
        forms = zip(results, *(passes.results for passes in sides), strict=True)
        context.mark_non_differentiable(
            *(x for x, *both in forms if not any(form.differentiated for form in both))
        )
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        sides, flag, operands = context.saved
        learning = [i for i, form in enumerate(sides[0].operands) if form.differentiated]

        def side(passes: Passes, xs: list[Tensor]) -> list[Tensor]:
            seeds = {Key("cotangent", i): x for i, x in enumerate(xs[len(operands) :])}
            found = {}
            if passes.backward.graph.outputs:
                found = passes.backward.on(_forward(passes, xs) | seeds)
            zeros = {Key("gradient", i): torch.zeros_like(xs[i]) for i in learning}
            return [found.get(key, x).contiguous() for key, x in zeros.items()]

        results = _branch(side, sides, flag, [*operands, *(x.contiguous() for x in cotangents)])
        return None, None, *map(dict(zip(learning, results, strict=True)).get, range(len(operands)))


def _forward(passes: Passes, operands: Sequence[Tensor]) -> dict[Key, Tensor]:
    given = {form.key(i): operands[i] for i, form in enumerate(passes.operands)}
    return given | passes.forward.on(given)


def _branch(
    side: Callable[[Passes, list[Tensor]], list[Tensor]],
    sides: Sequence[Passes],
    flag: Tensor,
    operands: Sequence[Tensor],
) -> list[Tensor]:
    specs = [*map(Spec.of, operands)]
    graphs = [_traced(functools.partial(side, passes), specs) for passes in sides]
    return Branch(graphs)([flag, *operands])


def lower_recurrence(lowering: Lowering, a: Mapping[str, Any]) -> Sequence[Value]:
    """For a recurrent layer that no kernel serves."""
    lanes, steps = lowering.lanes, unwrap(a["given"]).shape[isinstance(a["given"], Laned)]
    if steps <= SHORT:
        return lanes.map(recurrence.unrolled, *a.values())
    state = [a[name] for name in ("hidden", "memory") if a[name] is not None]
    shared = [name for name in ("lengths", "weight", "bias", "projection") if a[name] is not None]

    def in_order(x: Tensor) -> Tensor:
        return x.flip(0) if a["reverse"] else x

    def step(*values: Tensor) -> tuple[Tensor, ...]:
        x, time, *rest = values[len(state) :]
        named = dict(zip(shared, rest, strict=True))
        lengths = named.pop("lengths", None)
        cell = functools.partial(recurrence.advance, a["cell"], **named)
        return recurrence.within_length(cell, x, values[: len(state)], time, lengths)

    times = in_order(torch.arange(steps, device=lowering.tracer.device))
    operands = [*state, lanes.map(in_order, a["given"]), times, *map(a.__getitem__, shared)]
    *last, outputs = scan(lowering, lambda _, xs: lanes.map(step, *xs), operands, len(state), 2)
    return lanes.map(in_order, outputs), *last
