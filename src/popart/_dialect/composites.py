"""The operators of ``ai.graphcore`` that are ONNX's own, with operands in another layout."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from popart._dialect.table import macro, row
from tremula.onnx import Lowering, Node, Value
from tremula.onnx.internal import along, convolution, lstm, pad_constant

_GATE_ORDER = (1, 3, 0, 2)
"""ONNX's input, output, forget and cell gates among the SDK's forget, input, cell and output."""
_PER_AXIS = {"strides": 1, "dilations": 1, "inDilations": 1, "pads": 2, "outPads": 2}


@row("LSTM")
def packed_lstm(
    node: Node,
    x: Tensor,
    weights: Tensor,
    biases: Tensor | None = None,
    state: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    (_, batch, features), hidden = x.shape, weights.shape[-1]
    for name, tensor, shape in (
        ("weights", weights, (4, features + hidden, hidden)),
        ("biases", biases, (4, hidden)),
        ("initial state", state, (2, batch, hidden)),
    ):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"the {name} must have shape {list(shape)}")
    matrix = torch.cat([weights[gate].t() for gate in _GATE_ORDER])[None]
    if biases is not None:
        biases = pad_constant(torch.cat([biases[gate] for gate in _GATE_ORDER]), [0], [4 * hidden])
        biases = biases[None]
    sequence, last, memory = lstm(
        replace(node, attributes={"direction": "forward", "input_forget": 0}),
        x,
        *(part.contiguous() for part in matrix.split([features, hidden], 2)),
        biases,
        None if lengths is None else lengths.long(),
        *(() if state is None else state.split(1)),
    )
    return sequence[:, 0] if node.get("output_full_sequence", 1) else last[0], memory[0]


def _dilated(x: Tensor, axis: int, spacing: int) -> Tensor:
    """With ``spacing - 1`` zeros between neighbours."""
    if spacing == 1:
        return x
    gaps = pad_constant(x.movedim(axis, -1)[..., None], [0], [spacing - 1]).flatten(-2)
    return gaps[..., : 1 - spacing].movedim(-1, axis)


def _convolve(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    for axis, spacing in enumerate(node["inDilations"], 2):
        x = _dilated(x, axis, spacing)
    pads, rank = node["outPads"], x.dim() - 2
    if not any(pads):
        return convolution(node, x, weight, bias)
    result = pad_constant(convolution(node, x, weight), pads[:rank], pads[rank:])
    return result if bias is None else result + along(bias, 1, x.dim())


@macro("MultiConv")
def convolutions(lowering: Lowering, node: Node, *inputs: Any) -> tuple[Value, ...]:
    """Three inputs for each convolution, and their settings end to end."""
    results, done = [], 0
    for first in range(0, len(inputs), 3):
        x, weight = inputs[first : first + 2]
        rank = len(x.shape) - 2
        settings: dict[str, Any] = {
            name: node.get(name, [])[done * count : (done + rank) * count]
            for name, count in _PER_AXIS.items()
        }
        own = replace(node, attributes=settings | {"group": max(x.shape[1] // weight.shape[1], 1)})
        results.append(lowering.emit(_convolve, own, *inputs[first : first + 3]))
        done += rank
    return tuple(results)
