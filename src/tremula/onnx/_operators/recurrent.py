"""RNN, GRU and LSTM. The inputs of all steps are projected at once; the rest is unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._limits import MAX_TRIPS
from tremula.onnx._node import Node
from tremula.onnx._operators.indexing import reverse_within
from tremula.onnx._table import row

Activation = Callable[[Tensor], Tensor]
Cell = Callable[..., tuple[Tensor, ...]]

# Each function, and the defaults of those of alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "elu": (F.elu, (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), (0.2, 0.5)),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "relu": (F.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * torch.tanh(beta * x), (1.0, 1.0)),
    "sigmoid": (torch.sigmoid, ()),
    "softplus": (F.softplus, ()),
    "softsign": (F.softsign, ()),
    "tanh": (torch.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: F.threshold(x, alpha, 0), (1.0,)),
}


def _activations(node: Node, defaults: list[str]) -> list[Activation]:
    supplies = [iter(node.get(name, ())) for name in ("activation_alpha", "activation_beta")]

    def build(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"there is no activation {name!r}")
        function, fallbacks = _ACTIVATIONS[name.lower()]
        settings = [next(*pair) for pair in zip(supplies, fallbacks, strict=False)]
        return lambda x: function(x, *settings)

    return [build(name) for name in node.get("activations") or defaults * 2]


def _clipped(node: Node, x: Tensor) -> Tensor:
    return x.clamp(-node["clip"], node["clip"]) if "clip" in node.attributes else x


def _unroll(
    node: Node,
    make_cell: Callable[..., Cell],
    defaults: list[str],
    operands: Sequence[Any],
    initial: Sequence[Tensor | None],
) -> list[Tensor]:
    x, weights, recurrences, biases, lengths = operands
    batch_first = bool(node.get("layout"))
    if batch_first:
        x, *initial = (None if item is None else item.transpose(0, 1) for item in (x, *initial))
    if len(x) > MAX_TRIPS:
        raise ValueError(f"it is unrolled, and would pass the limit of {MAX_TRIPS:,} steps")
    hidden = recurrences.shape[2]
    if node.get("hidden_size", hidden) != hidden:
        raise ValueError(f"hidden_size {node['hidden_size']} does not match the weights' {hidden}")
    known = node.known(4)
    if known is not None and all(length == len(x) for length in known):
        lengths = None
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    activations = _activations(node, defaults)

    def reverse(steps: Tensor) -> Tensor:
        if lengths is None:
            return steps.flip(0)
        return reverse_within(steps, node.guarded(lengths.long(), 0))

    results = []
    for index, backwards in enumerate(node.choice("direction", directions)):
        input_bias, hidden_bias = (None, None) if biases is None else biases[index].chunk(2)
        if biases is not None and node.op_type != "GRU":  # Added once, and not at each step.
            input_bias, hidden_bias = torch.add(*biases[index].chunk(2)), None
        own = activations[index * len(defaults) : (index + 1) * len(defaults)]
        cell = make_cell(index, recurrences[index], hidden_bias, *own)
        state = [
            x.new_zeros(x.shape[1], hidden) if item is None else item[index] for item in initial
        ]
        projected = F.linear(reverse(x) if backwards else x, weights[index], input_bias)
        outputs = []
        for time, step in enumerate(projected.unbind(0)):
            updated = cell(step, *state)
            if lengths is None:
                state = list(updated)
                outputs.append(state[0])
            else:
                live = (lengths > time)[:, None]
                state = [torch.where(live, *pair) for pair in zip(updated, state, strict=True)]
                outputs.append(torch.where(live, state[0], 0))
        sequence = torch.stack(outputs)
        results.append([reverse(sequence) if backwards else sequence, *state])
    sequences, *finals = (torch.stack(items) for items in zip(*results, strict=True))
    if batch_first:
        return [sequences.permute(2, 1, 0, 3), *(item.transpose(0, 1) for item in finals)]
    return [sequences.transpose(0, 1), *finals]


def _padded(inputs: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    return inputs + (None,) * (count - len(inputs))


@row("RNN")
def rnn(node: Node, *inputs: Tensor | None) -> list[Tensor]:
    def make_cell(index: int, weight: Tensor, bias: Tensor | None, squash: Activation) -> Cell:
        return lambda step, hidden: (squash(_clipped(node, step + F.linear(hidden, weight, bias))),)

    inputs = _padded(inputs, 6)
    return _unroll(node, make_cell, ["Tanh"], inputs[:5], inputs[5:])


@row("GRU")
def gru(node: Node, *inputs: Tensor | None) -> list[Tensor]:
    def make_cell(
        index: int, weight: Tensor, bias: Tensor | None, gate: Activation, squash: Activation
    ) -> Cell:
        sizes = [2 * weight.shape[1], weight.shape[1]]
        gate_weight, new_weight = weight.split(sizes)
        gate_bias, new_bias = (None, None) if bias is None else bias.split(sizes)

        def cell(step: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
            gates, new = step.split(sizes, 1)
            gates = gate(_clipped(node, gates + F.linear(hidden, gate_weight, gate_bias)))
            keep, reset = gates.chunk(2, 1)
            if node.get("linear_before_reset"):
                new = new + reset * F.linear(hidden, new_weight, new_bias)
            else:
                new = new + F.linear(reset * hidden, new_weight, new_bias)
            new = squash(_clipped(node, new))
            return (new + keep * (hidden - new),)

        return cell

    inputs = _padded(inputs, 6)
    return _unroll(node, make_cell, ["Sigmoid", "Tanh"], inputs[:5], inputs[5:])


@row("LSTM")
def lstm(node: Node, *inputs: Tensor | None) -> list[Tensor]:
    inputs = _padded(inputs, 8)
    peepholes = inputs[7]

    def make_cell(index: int, weight: Tensor, bias: Tensor | None, *functions: Activation) -> Cell:
        activate, squash_input, squash_memory = functions

        def gate(total: Tensor, which: int, memory: Tensor) -> Tensor:
            if peepholes is not None:
                total = total + peepholes[index].chunk(3)[which] * memory
            return activate(_clipped(node, total))

        def cell(step: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
            write, read, keep, new = (step + F.linear(hidden, weight, bias)).chunk(4, 1)
            write = gate(write, 0, memory)
            keep = 1 - write if node["input_forget"] else gate(keep, 2, memory)
            memory = keep * memory + write * squash_input(_clipped(node, new))
            return gate(read, 1, memory) * squash_memory(memory), memory

        return cell

    return _unroll(node, make_cell, ["Sigmoid", "Tanh", "Tanh"], inputs[:5], inputs[5:7])
