"""RNN, GRU and LSTM. The forms that PyTorch has too are one operator, and the rest are loops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.capture import is_capturing
from tremula.onnx._node import Node
from tremula.onnx._operators.indexing import reverse_within
from tremula.onnx._table import row
from tremula.ops import primitives
from tremula.ops.control import SHORT
from tremula.ops.recurrence import project, recurrence, scan, within_length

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
_ORDINARY = {
    ("sigmoid", "tanh", "tanh"): "lstm",
    ("sigmoid", "tanh"): "gru",
    ("tanh",): "tanh",
    ("relu",): "relu",
}
_GATE_ORDERS = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2)}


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


def _ordinary_cell(node: Node, names: Sequence[str], own_cell: bool) -> str | None:
    """The cell of ``recurrence`` that does the same as one direction of the node, if any."""
    unusual = own_cell or node.get("input_forget") or "clip" in node.attributes
    if unusual or (node.op_type == "GRU" and not node.get("linear_before_reset")):
        return None
    return _ORDINARY.get(tuple(name.lower() for name in names))


def _reordered(cell: str, x: Tensor) -> Tensor:
    """A weight or a bias, with its gates in PyTorch's order."""
    order = _GATE_ORDERS.get(cell)
    return torch.cat([x.chunk(len(order))[gate] for gate in order]) if order else x


def _loop(
    step: Cell, given: Tensor, state: tuple[Tensor, ...], lengths: Tensor | None, reverse: bool
) -> tuple[Tensor, ...]:
    """``scan``, whose step is recorded only once if the sequence is long."""
    steps = len(given)
    if steps <= SHORT or not (given.is_meta or is_capturing()):
        return scan(step, given, state, lengths, reverse)
    sequences = [x.flip(0) if reverse else x for x in (given, torch.arange(steps))]
    token, *carried, x, time = primitives.loop_start(state, sequences)
    *new, output = within_length(step, x, tuple(carried), time, lengths)
    *last, outputs = primitives.loop_end(token, new, [output], steps)
    return outputs.flip(0) if reverse else outputs, *last


def _layer(
    node: Node,
    make_cell: Callable[..., Cell],
    defaults: list[str],
    operands: Sequence[Any],
    initial: Sequence[Tensor | None],
    own_cell: bool = False,
) -> list[Tensor]:
    x, weights, recurrences, biases, lengths = operands
    batch_first = bool(node.get("layout"))
    if batch_first:
        x, *initial = (None if item is None else item.transpose(0, 1) for item in (x, *initial))
    hidden = recurrences.shape[2]
    if node.get("hidden_size", hidden) != hidden:
        raise ValueError(f"hidden_size {node['hidden_size']} does not match the weights' {hidden}")
    known = node.known(4)
    if known is not None and all(length == len(x) for length in known):
        lengths = None
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    if len(weights) != len(node.choice("direction", directions)):
        raise ValueError(
            f"it is {node['direction']}, but has weights for {len(weights)} directions"
        )
    activations = _activations(node, defaults)
    names = node.get("activations") or defaults * 2

    def run(index: int, x: Tensor, reverse: bool) -> tuple[Tensor, ...]:
        own = slice(index * len(defaults), (index + 1) * len(defaults))
        cell = _ordinary_cell(node, names[own], own_cell)
        tensors = [weights[index], recurrences[index]]
        tensors += (None, None) if biases is None else biases[index].chunk(2)
        if cell:
            tensors = [None if item is None else _reordered(cell, item) for item in tensors]
        input_weight, weight, *both_biases = tensors
        given, bias = project(node.op_type.lower(), x, input_weight, *both_biases)
        state = tuple(
            x.new_zeros(x.shape[1], hidden) if item is None else item[index] for item in initial
        )
        if cell:
            return recurrence(cell, given, state, weight, bias, None, lengths, reverse)
        step = make_cell(index, weight, bias, *activations[own])
        return _loop(step, given, state, lengths, reverse)

    results = []
    for index, backwards in enumerate(node.choice("direction", directions)):
        if backwards and lengths is not None:  # Reversing them also checks the lengths.
            counts = node.guarded(lengths.long(), 0)
            sequence, *last = run(index, reverse_within(x, counts), False)
            results.append((reverse_within(sequence, counts), *last))
        else:
            results.append(run(index, x, backwards))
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
    return _layer(node, make_cell, ["Tanh"], inputs[:5], inputs[5:])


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
    return _layer(node, make_cell, ["Sigmoid", "Tanh"], inputs[:5], inputs[5:])


@row("LSTM")
def lstm(node: Node, *inputs: Any, rounded: Activation | None = None) -> list[Tensor]:
    """``rounded`` is applied to the input and to each hidden state, before their products."""
    inputs = _padded(inputs, 8)
    x, peepholes = rounded(inputs[0]) if rounded else inputs[0], inputs[7]

    def make_cell(index: int, weight: Tensor, bias: Tensor | None, *functions: Activation) -> Cell:
        activate, squash_input, squash_memory = functions

        def gate(total: Tensor, which: int, memory: Tensor) -> Tensor:
            if peepholes is not None:
                total = total + peepholes[index].chunk(3)[which] * memory
            return activate(_clipped(node, total))

        def cell(step: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
            hidden = rounded(hidden) if rounded else hidden
            write, read, keep, new = (step + F.linear(hidden, weight, bias)).chunk(4, 1)
            write = gate(write, 0, memory)
            keep = 1 - write if node["input_forget"] else gate(keep, 2, memory)
            memory = keep * memory + write * squash_input(_clipped(node, new))
            return gate(read, 1, memory) * squash_memory(memory), memory

        return cell

    defaults = ["Sigmoid", "Tanh", "Tanh"]
    own_cell = peepholes is not None or rounded is not None
    return _layer(node, make_cell, defaults, (x, *inputs[1:5]), inputs[5:7], own_cell)
