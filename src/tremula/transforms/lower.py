"""Replays a Program's graph on lanes, as ordinary differentiable torch calls.

Most operators vectorise as they are. The tables hold our own primitives, and the operators
for which PyTorch's rule is missing or slow.
"""

import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch.functional import bind_arguments
from tremula._torch.tracing import Tracer, argument_names
from tremula.graph import Graph, Key, ancestors, call, descendants, namespace_of, value
from tremula.kernels import choice
from tremula.kernels.choice import Chooser
from tremula.kernels.elementwise.recomputation import recomputed
from tremula.kernels.rows import Match, Site, Stage
from tremula.ops import primitives
from tremula.ops.recurrence import RECURRENCE
from tremula.program import RANDOM, Program, passes_gradient
from tremula.transforms import indexing, integer_products, layers, loops, replicas
from tremula.transforms.calls import Form, Passes, trace_passes
from tremula.transforms.control import Branch, Loop
from tremula.transforms.lanes import Laned, Lanes, Value, laned_in, like, unwrap
from tremula.transforms.linearity import is_linear
from tremula.transforms.outline import Layer, outline
from tremula.transforms.recompute import Origin


class Lowering:
    def __init__(
        self,
        program: Program,
        lanes: Lanes,
        tracer: Tracer,
        chooser: Chooser,
        random: Callable[[], Value],
        traced: dict[Hashable, Passes],
    ) -> None:
        """``traced`` remembers the layers of all of a step's graphs."""
        self.program, self.lanes, self.tracer = program, lanes, tracer
        self.watched: dict[int, Value] = {}
        self._chooser, self._random = chooser, random
        self._traced = traced

    def run(
        self,
        graph: Graph,
        load: Callable[[Key], Value],
        differentiated: Collection[Key] | None = None,
        has_peers: bool = False,
    ) -> dict[Key, Value]:
        """``differentiated`` has the outputs that a gradient comes back to: by default, all."""

        def typed(key: Key) -> Value:
            if key in graph.constants:
                x: Value = self.tracer.constant(graph.constants[key])
            else:
                x = self._random() if key == RANDOM else load(key)
            return like(x, _as_traced(unwrap(x), value(graph.inputs[key])))

        inputs = {key: typed(key) for key in graph.inputs}
        matches = self._chooser.choose(Stage.FORWARD, self._site(graph, inputs))
        ends = [
            n for k, n in graph.outputs.items() if differentiated is None or k in differentiated
        ]
        wanted = ancestors(ends, passes_gradient)
        weights = {n for k, n in graph.inputs.items() if k.kind in ("state", "constant")}
        values = {node: inputs[key] for key, node in graph.inputs.items()}
        steps = choice.steps_of(graph, matches)
        for layer in outline(graph, steps, self.program.gradient_rules, wanted, has_peers):
            if layer.signature is not None:
                self._call(layer, values, weights, wanted)
            else:
                choice.run(layer.steps, values, self._apply_match, self._apply)
        return {key: values[node] for key, node in graph.outputs.items()}

    def passes(
        self,
        function: Callable[["Lowering", list[Value]], Sequence[Value]],
        forms: Sequence[Form],
        copies: int = 1,
    ) -> Passes:
        """Trace ``function`` apart, with its own Lowering. It will run in ``copies`` places."""

        def traced(tracer: Tracer, operands: list[Value]) -> Sequence[Value]:
            inner = Lowering(
                self.program, self.lanes, tracer, self._chooser, self._random, self._traced
            )
            return function(inner, operands)

        def with_less_stash(joint: Graph) -> Graph:
            forward = {node for node in joint.nodes if node.meta["note"] is Origin.FORWARD}
            lean = self._chooser.fuses and copies > 1
            return recomputed(joint, forward, copies) if lean else joint

        return trace_passes(traced, forms, self.tracer.device, with_less_stash)

    def _call(
        self,
        layer: Layer,
        values: dict[fx.Node, Value],
        weights: Collection[fx.Node],
        wanted: Collection[fx.Node],
    ) -> None:
        def function(inner: Lowering, operands: list[Value]) -> list[Value]:
            own = dict(zip(layer.inputs, operands, strict=False))
            numbers = dict(zip(layer.numbers, operands[len(own) :], strict=True))

            def apply(node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                if node in numbers:
                    return self.lanes.map(node.target.overloadpacket.Tensor, args[0], numbers[node])
                return inner._apply(node, args, kwargs)

            choice.run(layer.steps, own, inner._apply_match, apply)
            return [own[x] if x in wanted else _detached(own[x]) for x in layer.outputs]

        operands = [*map(values.__getitem__, layer.inputs), *map(self._number, layer.numbers)]
        nodes = (*layer.inputs, *layer.numbers)
        forms = tuple(Form.of(x, node in weights) for x, node in zip(operands, nodes, strict=True))
        key = layer.signature, forms, self.tracer.device
        if (passes := self._traced.get(key)) is None:
            passes = self._traced[key] = self.passes(function, forms, layer.copies)
        values.update(zip(layer.outputs, passes(operands), strict=True))

    def _number(self, node: Any) -> Tensor:
        return self.tracer.number(node.args[1], value(node.args[0]).dtype)

    def _site(self, graph: Graph, inputs: Mapping[Key, Value]) -> Site:
        def having(quality: Callable[[Value], bool]) -> list[fx.Node]:
            return [graph.inputs[key] for key, x in inputs.items() if quality(x)]

        # Our primitives may give each lane its own result, whatever their operands.
        ours = [n for n in graph.nodes if namespace_of(n) == "tremula"]
        laned = [*having(lambda x: isinstance(x, Laned)), *ours] if self.lanes.count > 1 else []
        leaves = having(lambda x: unwrap(x).requires_grad)
        leaves += [node for node in ours if node.target is primitives.watch.default]
        differentiated = descendants(leaves, passes_gradient) if torch.is_grad_enabled() else set()
        return Site(graph, self.lanes.count, descendants(laned), differentiated)

    def _apply_match(self, match: Match, inputs: list[Any], shared: list[Any]) -> list[Value]:
        if laned_in(inputs):
            spread = (None if x is None else self.lanes.spread(x) for x in inputs)
            return [Laned(x) for x in choice.call_match(match, *spread, *shared)]
        alone = (None if x is None else x.unsqueeze(0) for x in inputs)
        return [x.squeeze(0) for x in choice.call_match(match, *alone, *shared)]

    def _apply(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.target is operator.getitem:
            return args[0][args[1]]
        if isinstance(node.target, Loop):
            return loops.lower_loop(self, node.target, *args)
        if isinstance(node.target, Branch):
            return loops.lower_branch(self, node.target, *args)
        kwargs.pop("memory_format", None)  # Layout is ours to choose.
        if "device" in argument_names(node.target):  # TorchScript's factories name none.
            kwargs["device"] = self.tracer.device
        rule = _RULES.get(node.target)
        result = rule(self, node, **bind_arguments(node.target, args, kwargs)) if rule else None
        if result is None:
            result = self.lanes.map(lambda a, k: call(node, a, k), args, kwargs)
        if isinstance(result, Laned):  # A scalar that gains an axis promotes differently.
            return Laned(result.tensor.to(value(node).dtype))
        return result


def _as_traced(x: Tensor, traced: Tensor) -> Tensor:
    """With the type that its readers expect, and the marks of a conjugate or a negative view."""
    x = x.to(traced.dtype)
    if traced.is_conj() and not x.is_conj():
        x = x.conj_physical().conj()
    return torch.ops.aten._neg_view(-x) if traced.is_neg() and not x.is_neg() else x


def _detached(x: Value) -> Value:
    return like(x, unwrap(x).detach())


def _with_gradient(lowering: Lowering, /, node: fx.Node, **a: Any) -> tuple[Value, ...]:
    lanes, rule = lowering.lanes, lowering.program.gradient_rules[a["rule"]]
    values, inputs = a["values"], a["inputs"]
    # Lanes that share a weight may share one run of its rule too, but only if that is linear.
    if laned_in((values, inputs, a["captured"])) or (lanes.count > 1 and not is_linear(rule)):
        values = [Laned(lanes.spread(x)) for x in values]

    class Rule(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *_: Tensor) -> tuple[Tensor, ...]:
            return tuple(unwrap(x).detach() for x in values)

        @staticmethod
        def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
            given = {"captured": a["captured"], "gradient": list(map(like, values, gradients))}
            results = lowering.run(rule, lambda key: given[key.kind][key.name]).values()
            return tuple(map(fit, inputs, results))

    def fit(x: Value, gradient: Value) -> Tensor:
        if isinstance(x, Laned):
            return lanes.spread(gradient)
        return lanes.spread(gradient).sum(0) if laned_in(values) else unwrap(gradient)

    return tuple(map(like, values, Rule.apply(*map(unwrap, inputs))))


def _watch(lowering: Lowering, /, node: fx.Node, x: Value, number: int) -> Value:
    watched = lowering.lanes.wrap(lowering.lanes.spread(x))
    if not unwrap(watched).requires_grad:
        watched = like(watched, unwrap(watched).detach().requires_grad_())
    lowering.watched[number] = watched
    return watched


def _host_call(lowering: Lowering, /, node: fx.Node, **a: Any) -> Any:
    """Once for each lane, even if all give it the same operands."""
    lanes = lowering.lanes
    inputs = [lanes.wrap(lanes.spread(x).detach()) for x in a["inputs"]]
    results = [unwrap(x).detach() for x in a["results"]]
    return lanes.map(primitives.host_call, inputs, a["function"], results)


def _on_lanes(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda lowering, /, node, **a: rule(lowering.lanes, node, a)


_FAMILIES = (layers, indexing, integer_products, replicas)
_RULES: dict[Any, Callable[..., Any]] = {
    **{op: _on_lanes(rule) for family in _FAMILIES for op, rule in family.RULES.items()},
    primitives.with_gradient.default: _with_gradient,
    primitives.host_call.default: _host_call,
    primitives.watch.default: _watch,
    primitives.select.default: lambda lowering, /, node, **a: loops.lower_select(lowering, **a),
    RECURRENCE: lambda lowering, /, node, **a: loops.lower_recurrence(lowering, a),
}
"""A rule may return None to leave the node to the default."""
