"""Stochastic rounding of half-precision anchors.

A CPU computes float16 in float32, so an activation is rounded once, when it leaves as an anchor.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tremula.onnx import Graph, Node, Value
from tremula.onnx.internal import Row, Step
from tremula.ops.random_bits import round_stochastically
from tremula.program import Block


def _round(node: Node, x: Tensor) -> Tensor:
    key = torch.randint(-(2**31), 2**31, (2,)).int()
    return round_stochastically(x.detach().float(), key)


def with_rounded_outputs(graph: Graph, blocks: dict[Node, Block]) -> Graph:
    """The new steps come last, so other random numbers stay the same. ``blocks`` gets theirs."""
    producers = {value: step.node for step in graph.steps for value in step.outputs}
    steps, outputs = list(graph.steps), list(graph.outputs)
    for index, value in enumerate(graph.outputs):
        if value.dtype == torch.float16 and value in producers:
            node, outputs[index] = replace(producers[value], annotations={}), Value(value.tensor)
            steps.append(Step(Row(_round), node, (value,), (outputs[index],)))
            if blocks:
                blocks[node] = blocks[producers[value]]
    return replace(graph, steps=steps, outputs=outputs)
