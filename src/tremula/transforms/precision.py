"""Half precision on processors without half arithmetic.

Activations become float32, so they do not overflow as they would on an IPU or a GPU. State
and outputs keep their types, and are rounded when they are stored. Explicit casts still
round.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from tremula._torch.retracing import retrace
from tremula.graph import Graph, Spec, call, tensors_in, value
from tremula.program import Program

aten = torch.ops.aten


def _is_half(node: fx.Node) -> bool:
    return any(tensor.dtype == torch.float16 for tensor in tensors_in(value(node)))


def _widen(argument: Any) -> Any:
    return torch.float32 if argument is torch.float16 else argument


def _widen_spec(spec: Spec) -> Spec:
    return replace(spec, dtype=_widen(spec.dtype))


def _apply(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if node.target is aten.view.dtype:  # Reads bits, so it needs the declared type.
        result = args[0].to(value(node.all_input_nodes[0]).dtype).view(args[1])
        return result.to(_widen(result.dtype))
    if node.target is aten._to_copy.default and _is_half(node):
        rounds = not _is_half(node.all_input_nodes[0])
        return args[0].to(torch.float16).to(torch.float32) if rounds else args[0]
    return call(node, tuple(map(_widen, args)), {k: _widen(v) for k, v in kwargs.items()})


def compute_half_in_float(program: Program) -> Program:
    def transform(graph: Graph) -> Graph:
        if not any(map(_is_half, [*graph.inputs.values(), *graph.nodes])):
            return graph
        return retrace(graph, _apply, _widen_spec)

    return program.transformed(transform)
