"""Graphs that call graphs: a function is vectorised and differentiated once, for many places."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tremula._torch.functional import functionalize
from tremula._torch.nested import Nested
from tremula._torch.tracing import DATA_DEPENDENT, Tracer, active_tracer
from tremula.errors import CaptureError
from tremula.graph import Graph, Key, Spec, add_copy, add_input, value
from tremula.kernels.elementwise.storage import is_dense
from tremula.transforms.lanes import Laned, Value, unwrap
from tremula.transforms.recompute import Origin, split_passes


class Call(Nested):
    """Its operands and results are its graph's inputs and outputs, in their order."""

    __name__ = "call"

    def __init__(self, graph: Graph) -> None:
        super().__init__([Spec.of(value(node)) for node in graph.outputs.values()])
        self.graph = graph

    def on(self, given: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """Record a call. ``given`` need not have the graph's constants."""
        tracer, graph = active_tracer(), self.graph
        constants = {key: tracer.constant(x) for key, x in graph.constants.items()}
        operands = [(constants if key in constants else given)[key] for key in graph.inputs]
        return dict(zip(graph.outputs, self(operands), strict=True))


def all_nodes(graph: Graph) -> Iterator[fx.Node]:
    """With those of the called graphs in place of the calls."""
    for node in graph.nodes:
        yield from all_nodes(node.target.graph) if isinstance(node.target, Call) else [node]


def inlined(graph: Graph, which: Callable[[Call], bool] = lambda call: True) -> Graph:
    """With the nodes of each call's graph in place of the call."""
    calls = {node.target for node in graph.nodes if isinstance(node.target, Call)}
    if not any(map(which, calls)):
        return graph
    flat, nodes = fx.Graph(), []

    def expand(source: Graph, operands: Sequence[fx.Node]) -> list[fx.Node]:
        copies: dict[Any, Any] = dict(zip(source.inputs.values(), operands, strict=True))
        for node in source.nodes:
            first: Any = node.args[0] if node.args else None
            if isinstance(node.target, Call) and which(node.target):
                copies[node] = expand(node.target.graph, [copies[x] for x in first])
            elif node.target is operator.getitem and isinstance(copies[first], list):
                copies[node] = copies[first][node.args[1]]
            else:
                copies[node] = add_copy(flat, node, copies.__getitem__)
                nodes.append(copies[node])
        return [copies[node] for node in source.outputs.values()]

    inputs = {key: add_input(flat, node) for key, node in graph.inputs.items()}
    outputs = dict(zip(graph.outputs, expand(graph, list(inputs.values())), strict=True))
    return Graph(tuple(nodes), inputs, outputs, graph.constants).extract(outputs)


class Form(NamedTuple):
    """All that a trace knows of a value."""

    spec: Spec
    laned: bool
    differentiated: bool
    weight: bool = False
    """What follows from weights alone is made again for the backward pass, and not stashed."""

    @classmethod
    def of(cls, x: Value, weight: bool = False) -> "Form":
        differentiated = unwrap(x).requires_grad and torch.is_grad_enabled()
        return cls(Spec.of(unwrap(x)), isinstance(x, Laned), differentiated, weight)

    def key(self, position: int) -> Key:
        """Of an operand."""
        return Key("state" if self.weight else "input", position)

    def wrap(self, x: Tensor) -> Value:
        return Laned(x) if self.laned else x


@dataclass(frozen=True, eq=False)
class Passes:
    """A function's forward and backward graph. Calling it records both, as autograd needs them.

    ``forward`` makes ``Key("output", i)`` and a stash from the operands. ``backward`` may read the
    operands, the stash and ``Key("cotangent", i)``, and makes ``Key("gradient", i)`` for each
    operand that has one. Cotangents and gradients lie in memory as their values do.
    """

    forward: Call
    backward: Call
    operands: Sequence[Form]
    results: Sequence[Form]

    def __call__(self, operands: Sequence[Value]) -> list[Value]:
        given = {form.key(i): unwrap(operands[i]) for i, form in enumerate(self.operands)}

        class Called(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, *_: Tensor) -> tuple[Tensor, ...]:
                made = self.forward.on(given)
                results = [made.pop(Key("output", i)) for i in range(len(self.results))]
                pairs = zip(results, self.results, strict=True)
                context.given = given | made
                context.mark_non_differentiable(*(x for x, f in pairs if not f.differentiated))
                return tuple(results)

            @staticmethod
            def backward(context: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
                seeds = {
                    Key("cotangent", index): laid_out_as(form.spec, cotangents[index])
                    for index, form in enumerate(self.results)
                    if form.differentiated
                }
                found = self.backward.on(context.given | seeds)
                return tuple(found.get(Key("gradient", i)) for i in range(len(given)))

        found = Called.apply(*given.values())
        return [form.wrap(x) for form, x in zip(self.results, found, strict=True)]


def trace_passes(
    function: Callable[[Tracer, list[Value]], Sequence[Value]],
    forms: Sequence[Form],
    device: torch.device,
    prepare: Callable[[Graph], Graph] = lambda joint: joint,
) -> Passes:
    """``prepare`` may rewrite the graph of both passes, before they are parted."""
    tracer = Tracer(device)
    with tracer.active(gradients=torch.is_grad_enabled()):
        operands = [tracer.input(form.key(i), form.spec) for i, form in enumerate(forms)]
        leaves = {i: x.requires_grad_() for i, x in enumerate(operands) if forms[i].differentiated}
        with tracer.noting(Origin.FORWARD):
            values = function(tracer, [f.wrap(x) for f, x in zip(forms, operands, strict=True)])
            found = [x if is_dense(x) else laid_out_as(Spec.of(x), x) for x in map(unwrap, values)]
        results = [
            Form.of(x)._replace(laned=isinstance(old, Laned))
            for x, old in zip(found, values, strict=True)
        ]
        outputs = {Key("output", index): x for index, x in enumerate(found)}
        early = list(outputs)
        if ends := [index for index, form in enumerate(results) if form.differentiated]:
            seeds = [tracer.input(Key("cotangent", i), results[i].spec) for i in ends]
            gradients = differentiate([found[i] for i in ends], [*leaves.values()], seeds)
            for index, gradient in zip(leaves, gradients, strict=True):
                if gradient is not None:
                    keeps = forms[index].weight and is_dense(gradient)  # The update takes any.
                    spec = Spec.of(gradient) if keeps else forms[index].spec
                    outputs[Key("gradient", index)] = laid_out_as(spec, gradient)
    joint = functionalize(tracer.finish(outputs, prune=False), device)
    forward, backward = split_passes(prepare(joint) if ends else joint, early, False, 0)
    return Passes(Call(forward), Call(backward), forms, results)


def differentiate(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    try:
        return torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)
    except DATA_DEPENDENT as error:
        raise CaptureError(
            f"The backward pass needs {error.func}, whose result has no static shape. Replace "
            "indexing by a mask with torch.where(), or detach() what needs no gradient."
        ) from None


def laid_out_as(spec: Spec, x: Tensor) -> Tensor:
    """``x``, dense, and with its axes in the order in memory that ``spec`` has."""
    x = x.resolve_conj().resolve_neg()
    if (strides := spec.strides) is None:
        return x.contiguous()
    order = sorted(range(x.dim()), key=lambda axis: -(strides[axis] or 2**62))
    if x.stride() == strides and is_dense(x):
        return x
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])
