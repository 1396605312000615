"""Fourier transforms. ONNX keeps real and imaginary parts in a last axis."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tremula.onnx._limits import check_size
from tremula.onnx._node import Node
from tremula.onnx._operators.common import as_type, axis_of, scalar, widened
from tremula.onnx._table import row
from tremula.onnx._types import torch_dtype


def _transform(x: Tensor, length: int | None, axis: int, inverse: bool, onesided: bool) -> Tensor:
    parts = widened(x).unbind(-1)
    if len(parts) not in (1, 2):
        raise ValueError("the last axis must have size 1 (real) or 2 (complex)")
    check_size([length or 0])
    signal = parts[0] if len(parts) == 1 else torch.complex(*parts)
    if inverse and onesided:
        return as_type(torch.fft.irfft(signal, length, axis).unsqueeze(-1), x.dtype)
    function = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return as_type(torch.view_as_real(function(signal, length, axis).resolve_conj()), x.dtype)


@row("DFT", static=("length", "axis"))
def fourier(node: Node, x: Tensor, length: Any, axis: Any) -> Tensor:
    axis = axis_of(-2 if axis is None else scalar(axis), x.dim())
    return _transform(x, scalar(length), axis, node["inverse"], node["onesided"])


@row("STFT", static=("step", "length"))
def short_time_fourier(
    node: Node, x: Tensor, step: Any, window: Tensor | None, length: Any
) -> Tensor:
    length = scalar(length) or (x.shape[1] if window is None else len(window))
    x = x.unsqueeze(2) if x.dim() == 2 else x  # As PyTorch's exporter writes a real signal.
    frames = x.unfold(1, length, scalar(step)).transpose(2, 3)
    if window is not None:
        frames = frames * window[:, None]
    bins = _transform(frames, None, 2, False, node["onesided"])
    # Exporters write a phase with atan(imaginary / real) and a test of imaginary > 0. That is NaN
    # for a bin that cancels exactly, and -pi, not pi, for a negative real one. ONNX Runtime's
    # transform leaves rounding errors there. These make the formula agree with atan2.
    error = bins.detach().abs().amax((2, 3), keepdim=True) * torch.finfo(x.dtype).eps ** 2
    real, imaginary = bins.unbind(3)
    return bins + error * (torch.stack([real == 0, real < 0], 3) & (imaginary == 0)[..., None])


@row("MelWeightMatrix", concrete=True)
def mel_weights(node: Node, *settings: Tensor) -> Tensor:
    bands, length, rate, lowest, highest = (item.item() for item in settings)
    check_size([int(length), int(bands)])
    low, high = 2595 * np.log10(1 + np.array([lowest, highest]) / 700)
    hertz = 700 * (10 ** ((low + np.arange(bands + 2) * (high - low) / (bands + 2)) / 2595) - 1)
    edges = (length + 1) * hertz // rate
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(centre - left, 1)
    falling = (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.where(bins < centre, rising, falling).clip(min=0))
    return torch.tensor(weights).to(torch_dtype(node["output_datatype"]))
