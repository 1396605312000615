"""Builds a graph's gradient graph. Each operator's gradient is traced from PyTorch's."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from popart._errors import popart_exception
from popart._internal.ir import BwdGraphInfo, ExpectedConnection, Graph, Op, Settings, Tensor
from popart._internal.ir import ExpectedConnectionType as Type
from popart._internal.ir.base import Function, Meaning, stand_ins
from popart._internal.ir.op import CallOp, GradOp, IfOp, IpuCopyOp, LoopOp, TransferOp, named
from popart._internal.types import is_float, spec_of
from tremula import graph as engine
from tremula._torch.functional import functionalize
from tremula._torch.tracing import Tracer
from tremula.graph import Key

Gradients = dict[int, Tensor]
_KEEP_EVERYTHING = ("Div", "Fmod", "Mul", "Pow")
"""In PopART their gradients take both operands and the result, and programs count on those inputs.

What no derivative reads is never stored.
"""


class Autodiff:
    def __init__(self, given: Mapping[Graph, BwdGraphInfo]) -> None:
        self._given = given
        self.made: dict[Graph, BwdGraphInfo] = {}
        self._remembered = functools.cache(self.differentiate)

    def differentiate(
        self, graph: Graph, provided: Sequence[Tensor], required: Sequence[Tensor]
    ) -> BwdGraphInfo:
        """What the gradient needs of the forward graph becomes an output of it."""
        for op in (op for op in graph.ops.values() if op.written()):
            raise op.refusal(
                f"The graph {graph.id} contains a modifying op: {op.opType()}. Autodiff needs the "
                "value that it overwrites. Use the operator without the trailing underscore."
            )
        for callee in graph.getCalledGraphs():
            if not callee.differentiable and callee not in self._given:
                raise popart_exception(
                    f"The graph {callee.id} has been marked as unsafe to autodiff from a caller. "
                    "Give its gradient graph in called_graphs_grad_info."
                )
        backward = _Backward(self, graph)
        self.made[graph] = backward.build(provided, required)
        for other in graph.ir.graphs.values():
            for op in other.getOps():
                if isinstance(op, CallOp) and op.callee is graph:
                    for index in range(len(op.outputs), len(graph.outputs)):
                        op.createAndConnectOutTensor(index, other.new_id(graph.outputs[index].name))
        return self.made[graph]

    def of_callee(self, graph: Graph, seeded: list[int], wanted: list[int]) -> BwdGraphInfo:
        if graph in self._given:
            return self._given[graph]
        provided = tuple(dict.fromkeys(graph.outputs[index] for index in seeded))
        return self._remembered(graph, provided, tuple(graph.inputs[index] for index in wanted))


class _Backward:
    def __init__(self, autodiff: Autodiff, forward: Graph) -> None:
        self._autodiff, self._forward = autodiff, forward
        self._graph = forward.ir.new_graph(f"{forward.id.rpartition('_subgraph')[0]}_grad")
        self._expected: list[ExpectedConnection] = []
        self._activations: dict[Tensor, Tensor] = {}
        self._gradients: dict[Tensor, Tensor] = {}

    def build(self, provided: Sequence[Tensor], required: Sequence[Tensor]) -> BwdGraphInfo:
        for tensor in provided:
            self._add(tensor, self._input(tensor, Type.FwdGrad, f"Gradient___{tensor.name}"))
        order, learning = self._forward.getOpSchedule(), {t for t in required if is_float(t.info)}
        for op in order:
            if not learning.isdisjoint(op.inputs.values()) and not isinstance(op, TransferOp):
                learning.update(t for t in op.outputs.values() if is_float(t.info))

        for op in reversed(order):
            outputs = {i: t for i, t in op.outputs.items() if t in learning}
            seeds = {i: self._gradients[t] for i, t in outputs.items() if t in self._gradients}
            wanted = [index for index, t in op.getInputIndexMap().items() if t in learning]
            if seeds and wanted:
                for index, gradient in self._through(op, seeds, wanted).items():
                    self._add(op.inputs[index], gradient)
        for tensor in required:
            own = self._gradients.get(tensor) or _zeros(self._graph, tensor)
            self._graph.outputs.append(self._named(own, f"Gradient___{tensor.name}"))
        outputs_meant = [ExpectedConnection(tensor.id, Type.FwdGrad) for tensor in required]
        return BwdGraphInfo(self._graph.id, self._expected, outputs_meant)

    def _input(self, tensor: Tensor, type: Type, name: str) -> Tensor:
        self._expected.append(ExpectedConnection(tensor.id, type))
        return self._graph.add_input(self._graph.new_id(name), tensor.info)

    def _named(self, tensor: Tensor, name: str) -> Tensor:
        """Each output is a tensor of its own, because callers look results up by tensor."""
        if tensor not in self._graph.inputs and tensor not in self._graph.outputs:
            return tensor
        return _emit(self._graph, "Identity", lambda x: x, [tensor], tensor, name)

    def _add(self, tensor: Tensor, gradient: Tensor) -> None:
        if tensor in self._gradients:
            terms, name = [self._gradients[tensor], gradient], f"Gradient___{tensor.name}"
            gradient = _emit(self._graph, "Add", _sum, terms, gradient, name)
        self._gradients[tensor] = gradient

    def _activation(self, tensor: Tensor) -> Tensor:
        if tensor not in self._activations:
            self._activations[tensor] = self._input(tensor, Type.Fwd, tensor.name)
            if tensor not in self._forward.inputs and tensor not in self._forward.outputs:
                self._forward.outputs.append(tensor)
        return self._activations[tensor]

    def _through(self, op: Op, seeds: Gradients, wanted: list[int]) -> Gradients:
        if isinstance(op, LoopOp):
            raise op.refusal(
                "Autodiff cannot go through repeat. Differentiate the repeated graph, and repeat "
                "a graph that calls both."
            )
        if isinstance(op, IfOp):
            return self._through_branches(op, seeds, wanted)
        if isinstance(op, CallOp):
            info = self._autodiff.of_callee(op.callee, list(seeds), wanted)
            found = self._call_gradient(op, info, seeds)
            return {index: found[index] for index in wanted if index in found}

        if op.opType() in _KEEP_EVERYTHING:
            for tensor in (*op.getInputTensors(), *op.getOutputTensors()):
                self._activation(tensor)
        if op.meaning.gradient:
            meaning, inputs, reached = op.meaning.gradient, [seeds[0]], wanted
        else:
            graph = _derivative(op, list(seeds), wanted)
            keys = [key for key in graph.inputs if key not in graph.constants]
            tensors = {"input": op.inputs, "output": op.outputs}
            inputs = [
                seeds[index] if kind == "gradient" else self._activation(tensors[kind][index])
                for kind, index in keys
            ]
            meaning = Meaning(functools.partial(_run, graph, keys), folds=op.meaning.folds)
            reached = [key.name for key in graph.outputs]
        if not reached:
            return {}
        own = GradOp(self._graph, op.settings, meaning)
        own.forward, own.results = op.opType(), [op.inputs[index].info for index in reached]
        if isinstance(op, IpuCopyOp):
            own.placed(vgraphId=op.source)
        elif len({op.inputs[index].place() for index in reached}) > 1:
            own.placed(vgraphId=None)
        own.add(inputs, [self._graph.new_id(f"Gradient___{op.inputs[i].name}") for i in reached])
        return dict(zip(reached, own.getOutputTensors(), strict=True))

    def _call_gradient(self, op: CallOp, info: BwdGraphInfo, seeds: Gradients) -> Gradients:
        """By the index of the call's input."""
        callee, graph, inputs = op.callee, self._graph, []
        for id, type in info.expectedInputs:
            tensor = callee.getTensor(id)
            if type is Type.FwdGrad:
                terms = [seed for index, seed in seeds.items() if callee.outputs[index] is tensor]
                inputs.append(_total(graph, terms, tensor))
            elif tensor in callee.inputs:
                inputs.append(self._activation(op.inputs[callee.inputs.index(tensor)]))
            else:
                index = callee.outputs.index(tensor)
                if index not in op.outputs:
                    op.createAndConnectOutTensor(index, op.graph.new_id(tensor.name))
                inputs.append(self._activation(op.outputs[index]))
        backward = graph.ir.getGraph(info.bwdGraphId)
        if len(inputs) != len(backward.inputs):
            raise op.refusal(
                f"The gradient graph {backward.id} has inputs of its own, such as accumulators, so "
                "autodiff cannot call it. Give it one that has only the expected inputs."
            )
        ids = [graph.new_id(tensor.name) for tensor in backward.outputs]
        results = CallOp(graph, op.settings, backward).add(inputs, ids).getOutputTensors()
        meant = (callee.getInputIndex(id) for id, _ in info.expectedOutputs)
        return dict(zip(meant, results, strict=False))

    def _through_branches(self, op: IfOp, seeds: Gradients, wanted: list[int]) -> Gradients:
        """The branch that was taken runs again, and then its gradient graph."""
        branches, inputs = [], [self._activation(op.inputs[0])]
        for callee, span in zip(op.branches, op.spans, strict=True):
            side = _Backward(self._autodiff, callee)
            graph, own = side._graph, [index - span.start for index in wanted if index in span]
            given = [graph.add_input(graph.new_id(t.name), t.info) for t in callee.inputs]
            cotangents = {
                i: graph.add_input(graph.new_id(t.name), t.info) for i, t in seeds.items()
            }
            info = self._autodiff.of_callee(callee, list(seeds), own)
            ids = [graph.new_id(tensor.name) for tensor in callee.outputs]
            again = CallOp(graph, op.settings, callee).add(given, ids)
            side._activations = {tensor: tensor for tensor in graph.tensors.values()}
            found = side._call_gradient(again, info, cotangents)
            graph.outputs = [
                (found.get(index - span.start) if index in span else None)
                or _zeros(graph, op.inputs[index])
                for index in wanted
            ]
            branches.append(graph)
            inputs += [*(self._activation(op.inputs[index]) for index in span), *seeds.values()]
        ids = [self._graph.new_id(f"Gradient___{op.inputs[index].name}") for index in wanted]
        joint = IfOp(self._graph, op.settings, (branches[0], branches[1])).add(inputs, ids)
        return dict(zip(wanted, joint.getOutputTensors(), strict=True))


def _derivative(op: Op, seeded: list[int], wanted: list[int]) -> engine.Graph:
    """It reads the operator's inputs and outputs, and computes again what lies between them."""
    tracer = Tracer()
    with tracer.active():
        inputs = stand_ins(tracer, op.getInputTensors())
        leaves = [inputs[index].requires_grad_() for index in wanted]
        outputs = op.compute(inputs)
        ends = [index for index in seeded if outputs[index].requires_grad]
        seeds = [tracer.input(Key("gradient", i), spec_of(op.results[i])) for i in ends]
        try:
            found = ends and torch.autograd.grad(
                [outputs[index] for index in ends], leaves, seeds, allow_unused=True
            )
        except (RuntimeError, popart_exception) as error:
            raise op.refusal(f"{op.opType()} has no gradient here: {error}") from None
        results: dict[Key, Any] = {
            Key("result", i): x for i, x in zip(wanted, found, strict=False) if x is not None
        }
        named_outputs = {Key("output", index): outputs[index] for index in op.outputs}
        joint = functionalize(tracer.finish(results | named_outputs, prune=False))
    given = {joint.outputs[k]: k for k in named_outputs if joint.outputs[k].op != "placeholder"}
    return joint.extract({key: joint.outputs[key] for key in results}, given)


def _run(graph: engine.Graph, keys: list[Key], *values: torch.Tensor) -> list[torch.Tensor]:
    given = {**graph.constants, **dict(zip(keys, values, strict=True))}
    return list(graph.run(given.__getitem__).values())


def _sum(first: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
    return sum((x.reshape(first.shape) for x in rest), first)


def _total(graph: Graph, terms: list[Tensor], like: Tensor) -> Tensor:
    if len(terms) < 2:
        return terms[0] if terms else _zeros(graph, like)
    return _emit(graph, "Add", _sum, terms, terms[0], f"Gradient___{like.name}")


def _zeros(graph: Graph, like: Tensor) -> Tensor:
    spec = spec_of(like.info)
    zeros = functools.partial(torch.zeros, spec.shape, dtype=spec.dtype)
    return _emit(graph, "Init", zeros, [], like, f"Gradient___{like.name}")


def _emit(
    graph: Graph, kind: str, function: Function, inputs: list[Tensor], like: Tensor, name: str
) -> Tensor:
    settings = Settings(vgraphId=like.place()[0])
    op = named(kind)(graph, settings, Meaning(function))
    op.results = [like.info]
    return op.add(inputs, [graph.new_id(name)]).outputs[0]
