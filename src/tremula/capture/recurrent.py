"""Recurrent layers, and the packed sequences that they accept."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula._torch.functional import PACK, UNPACK
from tremula.capture.operators import promote
from tremula.capture.scope import known_value
from tremula.errors import CaptureError, user_source
from tremula.ops.recurrence import project, recurrence

_CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}


def _lengths(tensor: Tensor) -> list[int]:
    lengths = known_value(tensor)
    if lengths is None:
        raise CaptureError(
            "A PackedSequence has a shape that depends on its lengths, but a compiled model has "
            "static shapes. Give the lengths as constants, or pass the padded sequences and mask "
            "the results.",
            user_source(),
        )
    return lengths


def _layers(function: Any, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    x, args = promote((x, args))
    if isinstance(args[2], bool):
        *args, batch_first = args
        x, *finals = _stack(_CELLS[function], x.transpose(0, 1) if batch_first else x, None, *args)
        return x.transpose(0, 1) if batch_first else x, *finals
    return _stack(_CELLS[function], x, _lengths(args[0]), *args[1:])


def _stack(
    cell: str,
    x: Tensor,
    sizes: list[int] | None,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """``x`` is packed if it has batch ``sizes``."""
    initial = [initial] if isinstance(initial, Tensor) else initial
    directions = 1 + bidirectional
    each = len(weights) // (count * directions)
    lengths = None if sizes is None else torch.tensor(_reaching(sizes))
    finals = []
    for layer in range(count):
        x = torch.dropout(x, dropout, train) if layer else x
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            input_weight, weight, *rest = weights[index * each : (index + 1) * each]
            biases = rest[:2] if biased else (None, None)
            projection = rest[-1] if len(rest) % 2 else None
            given, bias = project(cell, x, input_weight, *biases)
            given = given if sizes is None else _padded(given, sizes, 0, len(sizes))
            state = tuple(item[index] for item in initial)
            y, *last = recurrence(
                cell, given, state, weight, bias, projection, lengths, bool(direction)
            )
            outputs.append(y if sizes is None else y.flatten(0, 1)[_rows(sizes)])
            finals.append(last)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x, *map(torch.stack, zip(*finals, strict=True))


def _rows(sizes: Sequence[int]) -> Tensor:
    """Where a packed sequence's rows lie among those of the padded one."""
    return torch.tensor([t * sizes[0] + row for t, size in enumerate(sizes) for row in range(size)])


def _padded(data: Tensor, sizes: Sequence[int], fill: float, steps: int) -> Tensor:
    x = data.new_full((steps * sizes[0], *data.shape[1:]), fill)
    return x.index_copy(0, _rows(sizes), data).unflatten(0, (steps, sizes[0]))


def _reaching(counts: Sequence[int]) -> list[int]:
    """How many of ``counts`` exceed 0, 1 and so on: lengths to batch sizes, and back."""
    return [sum(count > step for count in counts) for step in range(counts[0])]


def _pack(function: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x, counts = x.transpose(0, 1) if batch_first else x, _lengths(lengths)
    steps, batch = x.shape[:2]
    in_range = len(counts) == batch and all(0 < count <= steps for count in counts)
    if not in_range or counts != sorted(counts, reverse=True):
        raise CaptureError(
            f"Cannot pack {batch} sequences of {steps} steps with the lengths {counts}. Give each "
            f"a length from 1 to {steps}, longest first unless enforce_sorted=False.",
            user_source(),
        )
    sizes = _reaching(counts)
    return x.flatten(0, 1)[_rows(sizes)], torch.tensor(sizes)


def _unpack(
    function: Any, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, steps: int
) -> tuple[Tensor, Tensor]:
    sizes = _lengths(batch_sizes)
    x = _padded(data, sizes, fill, steps)
    return x.transpose(0, 1) if batch_first else x, torch.tensor(_reaching(sizes))


HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_CELLS, _layers),
    PACK: _pack,
    UNPACK: _unpack,
}
