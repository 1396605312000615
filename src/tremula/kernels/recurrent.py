"""The loop of a recurrent layer as one call, with the weights packed once for all steps."""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels.library import Library, kernel_operator
from tremula.kernels.rows import (
    CALL,
    MULTIPLICATION,
    Match,
    Row,
    Site,
    Stage,
    are_float32,
    arguments,
    at,
    results,
)
from tremula.ops.recurrence import GATES, RECURRENCE

FORWARD, BACKWARD = Library("recurrent_forward.cpp"), Library("recurrent_backward.cpp")
_CELLS = ("lstm", "gru", "tanh", "relu")
_KEPT = {"lstm": 5, "gru": 4, "tanh": 1, "relu": 1}
"""The numbers that a step keeps of each unit, for the backward pass."""
_WIDEST_PANEL = 64
_UNROLLED_STEP = 20e-6


def _padded(units: int) -> int:
    return -(-units // _WIDEST_PANEL) * _WIDEST_PANEL


def _row_size(units: int, count: int = 1) -> int:
    """With a spare cache line, or the rows would all compete for the same few places there."""
    return count * _padded(units) + 16


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


@kernel_operator(
    "(Tensor given, Tensor hidden, Tensor? memory, Tensor? lengths, Tensor weight, Tensor? bias, "
    "str cell, bool reverse, bool training) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def recurrence(
    given: Tensor,
    hidden: Tensor,
    memory: Tensor | None,
    lengths: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    cell: str,
    reverse: bool,
    training: bool,
) -> tuple[Tensor, ...]:
    """The outputs, the last state and memory, the state before each step, and the gates."""
    (lanes, steps, batch, _), units = given.shape, hidden.shape[-1]
    outputs = given.new_empty(lanes, steps, batch, units)
    previous = given.new_empty(outputs.shape if training else 0)
    saved = given.new_empty(steps if training else 1, lanes, batch, _row_size(units, _KEPT[cell]))
    state = given.new_zeros(2, lanes, batch, _row_size(units))
    state[0, ..., :units] = hidden
    memory = given.new_empty(0) if memory is None else _copy(memory)
    panels = given.new_empty(GATES[cell] * _padded(units) * units)
    if outputs.numel():
        FORWARD.run_forward(
            *(_CELLS.index(cell), lanes, steps, batch, units, reverse),
            *map(_dense, (lengths, given, weight, bias)),
            *(panels, state, state.shape[-1], memory, outputs),
            *(previous if training else None, saved, saved.shape[-1]),
        )
    return outputs, _copy(state[steps % 2, ..., :units]), memory, previous, saved


@kernel_operator(
    "(Tensor d_outputs, Tensor d_hidden, Tensor? d_memory, Tensor? lengths, Tensor weight, "
    "Tensor previous, Tensor saved, str cell, bool reverse) -> (Tensor, Tensor, Tensor, Tensor)"
)
def recurrence_backward(
    d_outputs: Tensor,
    d_hidden: Tensor,
    d_memory: Tensor | None,
    lengths: Tensor | None,
    weight: Tensor,
    previous: Tensor,
    saved: Tensor,
    cell: str,
    reverse: bool,
) -> tuple[Tensor, ...]:
    """The gradients of ``given``, of a GRU's recurrent products, and of the first state."""
    (lanes, steps, batch, units), gates = d_outputs.shape, GATES[cell]
    d_given = weight.new_empty(lanes, steps, batch, gates * units)
    d_products = weight.new_empty(d_given.shape if cell == "gru" else 0)
    d_state = weight.new_zeros(lanes, batch, _row_size(units))
    d_state[..., :units] = d_hidden
    d_memory = weight.new_empty(0) if d_memory is None else _copy(d_memory)
    recent = weight.new_empty(2, lanes, batch, _row_size(units, gates))
    panels = weight.new_empty(gates * _padded(units) * units)
    if d_given.numel():
        BACKWARD.run_backward(
            *(_CELLS.index(cell), lanes, steps, batch, units, reverse),
            *map(_dense, (lengths, d_outputs, weight, previous, saved)),
            *(saved.shape[-1], panels, d_state, d_state.shape[-1], d_memory),
            *(recent, recent.shape[-1], d_given, d_products if cell == "gru" else None),
        )
    return d_given, d_products, _copy(d_state[..., :units]), d_memory


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *operands: Any) -> tuple[Tensor, ...]:
        outputs, hidden, memory, previous, saved = recurrence(*operands)
        lengths, weight, _, context.cell, context.reverse = operands[3:8]
        context.save_for_backward(lengths, weight, previous, saved)
        return (outputs, hidden, memory) if context.cell == "lstm" else (outputs, hidden)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cell, wanted = context.cell, context.needs_input_grad
        d_given, d_products, d_hidden, d_memory = recurrence_backward(
            *(*gradients, None)[:3], *context.saved_tensors, cell, context.reverse
        )
        d_products = (d_products if cell == "gru" else d_given).flatten(0, 2)
        previous = context.saved_tensors[2].flatten(0, 2)
        d_weight = torch.mm(d_products.t(), previous) if wanted[4] else None
        d_bias = d_products.sum(0) if wanted[5] else None
        d_memory = d_memory if wanted[2] else None
        return d_given, d_hidden, d_memory, None, d_weight, d_bias, None, None, None


def _run(cell: str, reverse: bool, used: list[int], *operands: Any) -> list[Tensor]:
    given, hidden, memory, lengths, *weights = operands
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
    lengths = None if lengths is None else lengths.long()
    found = Recurrence.apply(given, hidden, memory, lengths, *weights, cell, reverse, training)
    return [found[position] for position in used]


@at(RECURRENCE)
def _recurrences(site: Site, node: fx.Node) -> Match | None:
    a, used = arguments(node), results(node)
    if a["projection"] is not None or not are_float32(node):
        return None
    steps, batch, _ = value(a["given"]).shape
    products = site.lanes * batch * value(a["weight"]).numel() * MULTIPLICATION
    return Match(
        [a["given"], a["hidden"], a["memory"], a["lengths"]],
        list(used.values()),
        functools.partial(_run, a["cell"], a["reverse"], list(used)),
        steps * (_UNROLLED_STEP + products) - 4 * CALL,
        [a["weight"], a["bias"]],
    )


ROWS = [Row("recurrence", Stage.FORWARD, _recurrences, 1e-5, [FORWARD, BACKWARD])]
