"""The loop of a recurrent layer, as one operator. The inputs' products come before it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula._torch.eager import any_autocast
from tremula._torch.functional import RecordedFunction, transforms_are_active
from tremula._torch.tracing import current_tracer, map_tensors
from tremula.graph import at_least_float
from tremula.ops.control import SHORT
from tremula.ops.primitives import define, primitives

State = tuple[Tensor, ...]


def _lstm(given: Tensor, recurrent: Tensor, hidden: Tensor, memory: Tensor) -> State:
    write, keep, new, read = (given + recurrent).chunk(4, 1)
    memory = keep.sigmoid() * memory + write.sigmoid() * new.tanh()
    return read.sigmoid() * memory.tanh(), memory


def _gru(given: Tensor, recurrent: Tensor, hidden: Tensor) -> State:
    ours, theirs = given.chunk(3, 1), recurrent.chunk(3, 1)
    reset, keep = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    new = (ours[2] + reset * theirs[2]).tanh()
    return (new + keep * (hidden - new),)


CELLS: dict[str, Callable[..., State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "tanh": lambda given, recurrent, _: ((given + recurrent).tanh(),),
    "relu": lambda given, recurrent, _: ((given + recurrent).relu(),),
}
"""Each takes the products of the input and of the state, with the gates in PyTorch's order."""
GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def advance(
    cell: str,
    x: Tensor,
    *state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    projection: Tensor | None = None,
) -> State:
    new, *rest = CELLS[cell](x, F.linear(state[0], weight, bias), *state)
    return new if projection is None else F.linear(new, projection), *rest


def within_length(
    step: Callable[..., State], x: Tensor, state: State, time: int | Tensor, lengths: Tensor | None
) -> State:
    """The next state, then the output. Beyond its length, a sequence stands still and gives 0."""
    new = step(x, *state)
    if lengths is None:
        return *new, new[0]
    live = (lengths > time)[:, None]
    kept = (torch.where(live, *pair) for pair in zip(new, state, strict=True))
    return *kept, torch.where(live, new[0], 0)


def scan(
    step: Callable[..., State], given: Tensor, state: State, lengths: Tensor | None, reverse: bool
) -> State:
    """Unroll ``state = step(given[t], *state)``. Returns each ``state[0]``, then the last state."""
    outputs, steps = [], list(enumerate(given.unbind(0)))
    for time, x in reversed(steps) if reverse else steps:
        found = within_length(step, x, state, time, lengths)
        state = found[:-1]
        outputs.append(found[-1])
    return torch.stack(outputs[::-1] if reverse else outputs), *state


def unrolled(
    given: Tensor,
    hidden: Tensor,
    memory: Tensor | None,
    lengths: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    cell: str,
    reverse: bool,
) -> State:
    """What the operator means."""
    step = functools.partial(advance, cell, weight=weight, bias=bias, projection=projection)
    return scan(step, given, (hidden,) if memory is None else (hidden, memory), lengths, reverse)


def _shapes(given: Tensor, hidden: Tensor, memory: Tensor | None, *_: Any) -> list[Tensor]:
    state = [given.new_empty(x.shape) for x in (hidden, memory) if x is not None]
    return [given.new_empty(len(given), *hidden.shape), *state]


define(
    "recurrence(Tensor given, Tensor hidden, Tensor? memory, Tensor? lengths, Tensor weight, "
    "Tensor? bias, Tensor? projection, str cell, bool reverse) -> Tensor[]",
    _shapes,
    unrolled,
)
RECURRENCE = primitives.recurrence.default


class _Recurrence(RecordedFunction):
    @staticmethod
    def forward(context: Any, gradients: bool, *operands: Any) -> State:
        context.save_for_backward(*operands[:-2])
        context.settings = operands[-2:]
        with torch.set_grad_enabled(gradients):
            return tuple(RECURRENCE(*operands))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        again, needed = torch.is_grad_enabled(), context.needs_input_grad
        with torch.enable_grad():
            # Views, because one operand may have been computed from another.
            operands = [None if x is None else x.view_as(x) for x in context.saved_tensors]
            results = unrolled(*operands, *context.settings)  # type: ignore[arg-type]
        pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
        outputs, seeds = zip(*pairs, strict=True)
        leaves: Any = [x for x, wanted in zip(operands, needed[1:], strict=False) if wanted]
        found = iter(torch.autograd.grad(outputs, leaves, seeds, create_graph=again))
        return tuple(next(found) if wanted else None for wanted in needed)


def project(
    cell: str, x: Tensor, weight: Tensor, bias: Tensor | None, hidden_bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The products of all steps' inputs, and the bias that is left to add at each step."""
    x = x.contiguous()  # Or the bias would be added in a pass of its own.
    if cell == "gru" or bias is None or hidden_bias is None:
        return F.linear(x, weight, bias), hidden_bias
    return F.linear(x, weight, bias + hidden_bias), None


def recurrence(
    cell: str,
    given: Tensor,
    state: State,
    weight: Tensor,
    bias: Tensor | None = None,
    projection: Tensor | None = None,
    lengths: Tensor | None = None,
    reverse: bool = False,
) -> State:
    """One direction of one layer, over ``given[steps, batch, gates * units]``.

    Returns the outputs of all steps, then the last state.
    """
    steps, batch, width = given.shape
    units = width // GATES[cell]
    size = units if projection is None else len(projection)
    wanted: list[tuple[int, ...]] = [(batch, size)]
    wanted += [(batch, units)] * (cell == "lstm")
    wanted.append((GATES[cell] * units, size))
    found: list[tuple[int, ...]] = [tuple(x.shape) for x in (*state, weight)]
    for x, shape in ((bias, (width,)), (projection, (size, units)), (lengths, (batch,))):
        if x is not None:
            wanted.append(shape)
            found.append(tuple(x.shape))
    if not steps:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    if found != wanted or width % GATES[cell]:
        raise RuntimeError(f"The layer's state and weights need shapes {wanted}, not {found}")
    memory = state[1] if cell == "lstm" else None
    operands = (given, state[0], memory, lengths, weight, bias, projection, cell, reverse)
    # Autocast and torch.func work on PyTorch's own operators.
    if transforms_are_active() or (any_autocast() and (steps <= SHORT or not current_tracer())):
        return unrolled(*operands)
    if not any_autocast():
        return _Recurrence.apply(torch.is_grad_enabled(), *operands)
    # The loop runs in float32, and its results get the types that autocast gives one step's.
    step = advance(cell, given[0], *state, weight=weight, bias=bias, projection=projection)
    wide = map_tensors(lambda x: x.to(at_least_float(x.dtype)), operands)
    results = _Recurrence.apply(torch.is_grad_enabled(), *wide)
    return tuple(x.to(like.dtype) for x, like in zip(results, (step[0], *step), strict=True))
