"""Replays a Program's graph on lanes, as ordinary differentiable torch calls.

Most operators vectorise as they are. The table holds our own primitives, and the operators
for which PyTorch's rule is missing or slow.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tremula._torch.functional import bind_arguments
from tremula._torch.tracing import Tracer
from tremula.graph import Graph, Key, call, descendants, value
from tremula.kernels import choice
from tremula.kernels.choice import Chooser
from tremula.kernels.rows import Match, Site, Stage
from tremula.ops import primitives
from tremula.ops.recurrence import RECURRENCE, unrolled
from tremula.program import RANDOM, Program, passes_gradient
from tremula.transforms import indexing, replicas
from tremula.transforms.lanes import Laned, Lanes, Value, laned_in, like, unwrap
from tremula.transforms.linearity import is_linear

aten = torch.ops.aten
_ONE_ROW = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}


class Lowering:
    def __init__(
        self,
        program: Program,
        lanes: Lanes,
        tracer: Tracer,
        chooser: Chooser,
        random: Callable[[], Value],
    ) -> None:
        self.program, self.lanes, self.tracer = program, lanes, tracer
        self.watched: dict[int, Value] = {}
        self._chooser, self._random = chooser, random

    def run(self, graph: Graph, load: Callable[[Key], Value]) -> dict[Key, Value]:
        def typed(key: Key) -> Value:
            if key in graph.constants:
                x: Value = self.tracer.constant(graph.constants[key])
            else:
                x = self._random() if key == RANDOM else load(key)
            return like(x, unwrap(x).to(value(graph.inputs[key]).dtype))

        inputs = {key: typed(key) for key in graph.inputs}
        matches = self._chooser.choose(Stage.FORWARD, self._site(graph, inputs))
        return choice.run(graph, matches, inputs, self._apply_match, self._apply)

    def _site(self, graph: Graph, inputs: Mapping[Key, Value]) -> Site:
        def having(quality: Callable[[Value], bool]) -> list[fx.Node]:
            return [graph.inputs[key] for key, x in inputs.items() if quality(x)]

        # Our primitives may give each lane its own result, whatever their operands.
        ours = [n for n in graph.nodes if getattr(n.target, "namespace", None) == "tremula"]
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
        kwargs.pop("memory_format", None)  # Layout is ours to choose.
        if "device" in kwargs:
            kwargs["device"] = self.tracer.device
        rule = _RULES.get(node.target)
        result = rule(self, node, **bind_arguments(node.target, args, kwargs)) if rule else None
        if result is None:
            result = self.lanes.map(lambda a, k: call(node, a, k), args, kwargs)
        if isinstance(result, Laned):  # A scalar that gains an axis promotes differently.
            return Laned(result.tensor.to(value(node).dtype))
        return result


def _joined(lanes: Lanes, function: Callable[..., Tensor], *values: Value) -> Value:
    """Apply ``function`` with the lanes joined to its operands' batch axis."""
    if not laned_in(values):
        return function(*values)
    result = function(*(lanes.spread(x).flatten(0, 1) for x in values))
    return Laned(result.unflatten(0, (lanes.count, -1)))


def _convolution(lowering: Lowering, /, node: fx.Node, input: Value, **rest: Any) -> Value | None:
    if laned_in(rest):
        return None

    def convolve(x: Tensor) -> Tensor:
        settings = dict(rest)
        if sequence := x.dim() == 3:  # As an image of one row, so that its channels can be last.
            x, settings["weight"] = x.unsqueeze(2), rest["weight"].unsqueeze(2)
            settings |= {name: [first, *rest[name]] for name, first in _ONE_ROW.items()}
        x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
        y = torch.convolution(x, **settings)
        return y.squeeze(2) if sequence else y

    return _joined(lowering.lanes, convolve, input)


def _group_norm(lowering: Lowering, /, node: fx.Node, **a: Any) -> tuple[Value] | None:
    if laned_in((a["weight"], a["bias"])) or not _only_first_result_used(node):
        return None

    def normalise(x: Tensor) -> Tensor:
        return torch.group_norm(x, a["group"], a["weight"], a["bias"], a["eps"])

    return (_joined(lowering.lanes, normalise, a["input"]),)


def _fixed_batch_norm(lowering: Lowering, /, node: fx.Node, input: Value, **a: Any) -> Any:
    operands = (a["running_mean"], a["running_var"], a["weight"], a["bias"])
    if laned_in(operands):
        return (lowering.lanes.map(_normalise, input, *operands, a["eps"]),)
    return (_joined(lowering.lanes, lambda x: F.batch_norm(x, *operands, eps=a["eps"]), input),)


def _normalise(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 2))
    scale = (variance + eps).rsqrt()
    y = (x - mean.view(shape)) * (scale if weight is None else scale * weight).view(shape)
    return (y if bias is None else y + bias.view(shape)).to(x.dtype)


def _batch_norm(lowering: Lowering, /, node: fx.Node, **a: Any) -> tuple[Value, ...]:
    x, weight, bias, eps = a.values()
    dtype = value(node)[1].dtype
    if not laned_in((x, weight, bias)):
        weight, bias = (None if t is None else t.to(dtype) for t in (weight, bias))
        y, mean, inverse = torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)
        return y, mean.to(dtype), (inverse.to(dtype) ** -2 - eps).clamp(min=0)

    def normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, ...]:
        axes, wide = [0, *range(2, x.dim())], x.to(dtype)
        mean = wide.mean(axes, keepdim=True)
        variance = (wide - mean).square().mean(axes)
        y = _normalise(wide, mean.flatten(), variance, weight, bias, eps)
        return y.to(x.dtype), mean.flatten(), variance

    return lowering.lanes.map(normalise, x, weight, bias)


def _attention(lowering: Lowering, /, node: fx.Node, **a: Any) -> tuple[Value]:
    """Capture records the CPU's kernel. Let PyTorch choose again, for this device."""
    operands = [a["query"], a["key"], a["value"]]
    if a["attn_mask"] is not None:
        batch = value(node)[0].shape[0]

        def widen(mask: Tensor) -> Tensor:
            mask = mask.reshape(*[1] * (4 - mask.dim()), *mask.shape)
            return mask.expand(batch, -1, -1, -1)

        operands.append(lowering.lanes.map(widen, a["attn_mask"]))

    def attend(query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        options = {"scale": a["scale"], "enable_gqa": query.shape[1] != key.shape[1]}
        return F.scaled_dot_product_attention(
            query, key, values, mask, is_causal=a["is_causal"], **options
        )

    return (_joined(lowering.lanes, attend, *operands),)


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


def _only_first_result_used(node: fx.Node) -> bool:
    return all(user.args[1] == 0 for user in node.users)


_RULES: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.native_group_norm.default: _group_norm,
    aten.native_batch_norm.default: _fixed_batch_norm,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    **{op: _on_lanes(rule) for op, rule in (indexing.RULES | replicas.RULES).items()},
    primitives.batch_norm.default: _batch_norm,
    RECURRENCE: _on_lanes(lambda lanes, _, a: lanes.map(unrolled, *a.values())),
    primitives.with_gradient.default: _with_gradient,
    primitives.host_call.default: _host_call,
    primitives.watch.default: _watch,
}
"""A rule may return None to leave the node to the default."""
