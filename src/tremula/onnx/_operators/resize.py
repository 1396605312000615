"""Resize and Upsample. Each axis's source pixels and weights are worked out at import time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._limits import check_size
from tremula.onnx._node import Node
from tremula.onnx._operators.common import along, as_type, axes_of
from tremula.onnx._table import row

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"}


@dataclass(frozen=True)
class _Axis:
    index: int
    old: int
    new: int
    scale: float
    start: float = 0.0
    end: float = 1.0


def _positions(node: Node, axis: _Axis) -> np.ndarray:
    """Where each output pixel lies in the input."""
    pixels, last = np.arange(axis.new, dtype=np.float64), axis.old - 1
    exact = axis.scale * axis.old
    centred = (pixels + 0.5) / axis.scale - 0.5
    fractions = pixels / (axis.new - 1) if axis.new > 1 else pixels + 0.5
    region = (axis.end - axis.start) * fractions + axis.start
    options = {
        "asymmetric": pixels.astype(np.float32) / np.float32(axis.scale),  # 3 / 0.3 must give 10.
        "align_corners": pixels * last / max(axis.new - 1, 1),
        "half_pixel": centred,
        "half_pixel_symmetric": centred + axis.old / 2 * (1 - axis.new / exact),
        "pytorch_half_pixel": centred if axis.new > 1 else pixels,
        "tf_half_pixel_for_nn": centred + 0.5,
        "tf_crop_and_resize": region * last,
    }
    return node.choice("coordinate_transformation_mode", options, "asymmetric")


def _taps(node: Node, axis: _Axis, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Source pixels and their weights, each ``[tap, output pixel]``."""
    cubic = node["mode"] == "cubic"
    stretch = min(axis.scale, 1) if node.get("antialias") else 1
    reach = math.ceil((2 if cubic else 1) / stretch)
    sources = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(sources - positions) * stretch
    if cubic:
        slope = node["cubic_coeff_a"]
        near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * slope
        weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    else:
        weights = np.maximum(1 - distance, 0)
    if node.get("exclude_outside"):
        weights = weights * ((sources >= 0) & (sources < axis.old))
    totals = weights.sum(0)
    return sources, weights / np.where(totals == 0, 1, totals)


def _resize_axis(node: Node, x: Tensor, axis: _Axis) -> Tensor:
    def pick(sources: np.ndarray) -> Tensor:
        pixels = sources.clip(0, axis.old - 1).astype(np.int64)
        return x.index_select(axis.index, torch.tensor(pixels))

    positions = _positions(node, axis)
    if node["mode"] == "nearest":
        # Opset 10 has no setting. This default is ONNX Runtime's.
        default = "ceil" if axis.scale < 1 else "floor"
        return pick(node.choice("nearest_mode", _ROUNDINGS, default)(positions))
    terms = [
        pick(sources) * along(torch.tensor(weights, dtype=x.dtype), axis.index, x.dim())
        for sources, weights in zip(*_taps(node, axis, positions), strict=True)
    ]
    return sum(terms[1:], terms[0])


def _with_torch(node: Node, x: Tensor, axes: list[_Axis]) -> Tensor | None:
    """PyTorch's kernels, if one of them samples the same positions."""
    if not 3 <= x.dim() <= 5 or not x.is_floating_point() or node.get("antialias"):
        return None
    if node["mode"] == "cubic" or any(axis.index < 2 for axis in axes):
        return None
    sizes = list(x.shape[2:])
    for axis in axes:
        sizes[axis.index - 2] = axis.new
    if node["mode"] == "nearest":
        rounding = node.choice("nearest_mode", _ROUNDINGS, "floor")
        repeats = all(
            axis.new % axis.old == 0
            and np.array_equal(
                rounding(_positions(node, axis)), np.arange(axis.new) * axis.old // axis.new
            )
            for axis in axes
        )
        return F.interpolate(x, sizes) if repeats else None
    coordinates = node.get("coordinate_transformation_mode")
    if coordinates not in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        return None
    if any(axis.new < 2 or not math.isclose(axis.scale * axis.old, axis.new) for axis in axes):
        return None
    mode = ("linear", "bilinear", "trilinear")[x.dim() - 3]
    return F.interpolate(x, sizes, mode=mode, align_corners=coordinates == "align_corners")


@row("Resize", since=11, static=("roi", "scales", "sizes"))
def resize(node: Node, x: Tensor, roi: Any, scales: Any, sizes: Any) -> Tensor:
    interpolates = node.choice("mode", _MODES) != "nearest"
    indices = axes_of(node.get("axes", range(x.dim())), x.dim())
    old = [x.shape[index] for index in indices]
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(old):
        raise ValueError(f"it needs either scales or sizes, with {len(old)} entries")
    if sizes:
        scales = [new / size for new, size in zip(sizes, old, strict=True)]
        policies = {"stretch": None, "not_larger": min, "not_smaller": max}
        if policy := node.choice("keep_aspect_ratio_policy", policies, "stretch"):
            scales = [policy(scales)] * len(old)
            sizes = [math.floor(scales[0] * size + 0.5) for size in old]
    else:  # In float32, as the scales are: 0.7 * 10 must give 7.
        sizes = (np.array(scales, np.float32) * np.array(old, np.float32)).astype(np.int64).tolist()
    check_size(sizes)
    crops = node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    region = (roi[: len(old)], roi[len(old) :]) if crops and roi else ()
    axes = [_Axis(*fields) for fields in zip(indices, old, sizes, scales, *region, strict=True)]
    axes = [axis for axis in axes if (axis.scale, axis.start, axis.end) != (1, 0, 1)]
    if not crops and (result := _with_torch(node, x, axes)) is not None:
        return result
    result = x.float() if interpolates and not x.is_floating_point() else x
    for axis in axes:
        result = _resize_axis(node, result, axis)
    for axis in axes if crops else ():
        positions = _positions(node, axis)
        outside = torch.tensor((positions < 0) | (positions > axis.old - 1))
        result = result.masked_fill(
            along(outside, axis.index, x.dim()), node["extrapolation_value"]
        )
    return result if result.dtype == x.dtype else as_type(result.round(), x.dtype)


@row("Resize", "Upsample", static=("scales",))
def resize_by_scales(node: Node, x: Tensor, scales: Any) -> Tensor:
    scales = scales or [1, 1, node["height_scale"], node["width_scale"]]
    return resize(node, x, None, scales, None)
