"""Recurrent layers, and the packed sequences that they accept.

Sequences whose lengths are known only at run time stay padded. That is hidden from all but
PyTorch's own recurrent layers and the function that unpacks them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula._torch.functional import PACK, UNPACK
from tremula._torch.modules import total_length_is_given
from tremula.capture.assumptions import assume
from tremula.capture.recorder import Padded
from tremula.capture.scope import current_recorder, is_known, known_value
from tremula.errors import CaptureError, user_source
from tremula.ops.recurrence import project, recurrence

CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
_REFUSAL = (
    "A PackedSequence has a shape that depends on its lengths, but a compiled model has static "
    "shapes. Give the lengths as constants, or use it only in recurrent layers and "
    "pad_packed_sequence()."
)


def _lengths(tensor: Tensor) -> list[int]:
    lengths = known_value(tensor)
    if lengths is None:
        raise CaptureError(_REFUSAL, user_source())
    return lengths


def _hide(tensor: Tensor, lengths: Tensor) -> Tensor:
    refusal = CaptureError(_REFUSAL, user_source())
    current_recorder().padded[id(tensor)] = Padded(tensor, refusal, lengths)
    return tensor


def _hidden_lengths(batch_sizes: Tensor) -> Tensor | None:
    padded = current_recorder().padded.get(id(batch_sizes))
    return padded.lengths if padded else None


def _layers(function: Any, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    cell = CELLS[function]
    if isinstance(args[2], bool):
        *settings, batch_first = args
        x, *finals = _stack(cell, x.transpose(0, 1) if batch_first else x, None, None, *settings)
        return x.transpose(0, 1) if batch_first else x, *finals
    if (lengths := _hidden_lengths(args[0])) is not None:
        x, *finals = _stack(cell, x.unflatten(0, (-1, len(lengths))), None, lengths, *args[1:])
        return _hide(x.flatten(0, 1), lengths), *finals
    sizes = _lengths(args[0])
    return _stack(cell, x, sizes, torch.tensor(_reaching(sizes)), *args[1:])


def _stack(
    cell: str,
    x: Tensor,
    sizes: list[int] | None,
    lengths: Tensor | None,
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


def _live(x: Tensor, lengths: Tensor) -> Tensor:
    """Where ``x[steps, batch, ...]`` is not padding."""
    return (torch.arange(len(x))[:, None] < lengths).view(*x.shape[:2], *[1] * (x.dim() - 2))


def _pack(function: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    steps, batch = x.shape[:2]
    advice = f"Give each a length from 1 to {steps}, longest first unless enforce_sorted=False."
    if not is_known(lengths) and lengths.shape == (batch,):
        bounded = torch.cat([lengths.new_full([1], steps), lengths, lengths.new_ones(1)])
        assume(bounded[:-1] >= bounded[1:], f"Cannot pack these sequences. {advice}")
        x = torch.where(_live(x, lengths), x, 0)  # The padding may hold NaN.
        return _hide(x.flatten(0, 1), lengths), _hide(torch.full([steps], batch), lengths)
    counts = _lengths(lengths)
    in_range = len(counts) == batch and all(0 < count <= steps for count in counts)
    if not in_range or counts != sorted(counts, reverse=True):
        raise CaptureError(
            f"Cannot pack {batch} sequences of {steps} steps with the lengths {counts}. {advice}",
            user_source(),
        )
    sizes = _reaching(counts)
    return x.flatten(0, 1)[_rows(sizes)], torch.tensor(sizes)


def _unpack(
    function: Any, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, steps: int
) -> tuple[Tensor, Tensor]:
    if (lengths := _hidden_lengths(batch_sizes)) is None:
        sizes = _lengths(batch_sizes)
        x, lengths = _padded(data, sizes, fill, steps), torch.tensor(_reaching(sizes))
    else:
        if not total_length_is_given():
            assume(
                lengths[0] == steps,
                "No sequence fills the padded batch, so the shape of the unpacked one depends on "
                "tensor values. Pass total_length to pad_packed_sequence().",
            )
        x = data.unflatten(0, (-1, len(lengths)))
        x = torch.cat([x, x.new_zeros(steps - len(x), *x.shape[1:])])
        x = x.masked_fill(~_live(x, lengths), fill)
    return x.transpose(0, 1) if batch_first else x, lengths


HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(CELLS, _layers),
    PACK: _pack,
    UNPACK: _unpack,
}
