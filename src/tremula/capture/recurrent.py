"""Recurrent layers, unrolled over time, and the packed sequences that they accept.

The fused kernels differ by device, and cannot fuse micro-batches.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula._torch.functional import PACK, UNPACK, decomposition
from tremula.capture.operators import promote
from tremula.capture.scope import known_value
from tremula.errors import CaptureError, user_source

aten = torch.ops.aten

_LAYERS = {
    torch.lstm: aten.lstm,
    torch.gru: aten.gru,
    torch.rnn_tanh: aten.rnn_tanh,
    torch.rnn_relu: aten.rnn_relu,
}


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
    """One layer at a time, because PyTorch's decomposition loses the dropout between them."""
    x, args = promote((x, args))
    if isinstance(args[2], bool):
        layer = decomposition(_LAYERS[function].input)
        before, after, args = [], [args[-1]], args[:-1]
    else:
        layer = decomposition(_LAYERS[function].data)
        before, after, args = [_lengths(args[0])], [], args[1:]
    hidden, weights, biased, count, dropout, train, bidirectional = args
    directions, each = 1 + bidirectional, len(weights) // count
    finals = []
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        for index in range(count):
            rows = slice(index * directions, (index + 1) * directions)
            first = hidden[rows] if isinstance(hidden, Tensor) else [h[rows] for h in hidden]
            own = weights[index * each : (index + 1) * each]
            x = torch.dropout(x, dropout, train) if index else x
            x, *last = layer(x, *before, first, own, biased, 1, 0.0, train, bidirectional, *after)
            finals.append(last)
    return x, *map(torch.cat, zip(*finals, strict=True))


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
    rows = [step * batch + row for step, size in enumerate(sizes) for row in range(size)]
    return x.flatten(0, 1)[torch.tensor(rows)], torch.tensor(sizes)


def _unpack(
    function: Any, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, steps: int
) -> tuple[Tensor, Tensor]:
    sizes = _lengths(batch_sizes)
    rows = [step * sizes[0] + row for step, size in enumerate(sizes) for row in range(size)]
    x = data.new_full((steps * sizes[0], *data.shape[1:]), fill)
    x = x.index_copy(0, torch.tensor(rows), data).unflatten(0, (steps, sizes[0]))
    return x.transpose(0, 1) if batch_first else x, torch.tensor(_reaching(sizes))


HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_LAYERS, _layers),
    PACK: _pack,
    UNPACK: _unpack,
}
