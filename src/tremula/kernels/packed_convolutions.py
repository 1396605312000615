"""Gives a convolution with frozen weights its batch norm, its residual sum and its activation.

The weights are scaled and packed by operators that ``frozen.hoist`` then takes out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch import onednn
from tremula.graph import new_bytes, value
from tremula.kernels.convolutions import Geometry
from tremula.kernels.epilogues import next_reader, with_activation, with_sum
from tremula.kernels.frozen_layers import (
    LIBRARY,
    STORED_POINTS,
    Method,
    frozen_convolution,
)
from tremula.kernels.rows import (
    BYTE,
    MULTIPLICATION,
    Match,
    Row,
    Site,
    Stage,
    are_float32,
    arguments,
    at,
    results,
    with_strides_of,
)

aten = torch.ops.aten
_STATISTICS = ("running_mean", "running_var", "weight", "bias")
_PATCHES = {
    (1, 1): [(Method.LARGE_PATCHES, 4, 36), (Method.SMALL_PATCHES, 2, 16)],
    (2, 2): [(Method.STRIDED_PATCHES, 2, 25)],
}
"""For each stride, Winograd's methods, with the side of a patch and the products that it takes."""
Choice = tuple[Method | None, float]
"""The method, or None for oneDNN's, and its share of the time that PyTorch's operator takes."""


def _are_frozen(site: Site, *nodes: fx.Node | None) -> bool:
    return all(node is None or node in site.frozen for node in nodes)


def _norm_after(site: Site, node: fx.Node) -> tuple[dict[str, Any], fx.Node] | None:
    found = next_reader(site, node, 3)
    if found is None or found[0].target is not aten.native_batch_norm.default:
        return None
    norm, used = arguments(found[0]), results(found[0])
    foldable = not norm["training"] and _are_frozen(site, *(norm[name] for name in _STATISTICS))
    return (norm, used[0]) if foldable and value(found[1]).dim() == 4 and [*used] == [0] else None


def _folded(weight: Tensor, bias: Tensor | None, eps: float, *norm: Any) -> tuple[Tensor, Tensor]:
    mean, variance, gain, offset = norm
    scale = (variance + eps).rsqrt()
    scale = scale if gain is None else scale * gain
    shift = (-mean if bias is None else bias - mean) * scale
    return weight * scale.view(-1, 1, 1, 1), shift if offset is None else shift + offset


def _by_onednn(g: Geometry) -> Choice | None:
    return (None, 0.75) if onednn.is_available() else None


def _by_windows(g: Geometry) -> Choice | None:
    if g.groups == 1:
        return Method.WINDOWS, 0.7
    return (Method.DEPTHWISE, 0.0) if g.groups == g.input[1] == g.weight[0] else None


def _by_winograd(g: Geometry) -> Choice | None:
    (filters, channels, *taps), stride = g.weight, (g.stride[0], g.stride[1])
    if (*taps, g.groups) != (3, 3, 1) or (stride != (1, 1) and max(g.dilation) > 1):
        return None
    shares = {}
    for method, side, points in _PATCHES.get(stride, ()):
        patches = g.patches(side)
        # The packed weights are larger, and a few patches cannot hide reading them.
        products = max(points * patches, STORED_POINTS[method] * 4 * BYTE / MULTIPLICATION)
        work = products * channels * filters + 5 * side * points * patches * (channels + filters)
        shares[method] = work / g.multiplications
    best = min(shares, key=shares.__getitem__, default=None)
    return (best, 0.7 * shares[best]) if best and shares[best] < 0.9 else None


def _with_onednn(g: Geometry, x: Tensor, weight: Tensor, bias: Any, addend: Any) -> Tensor:
    settings = (g.padding, g.stride, g.dilation, g.groups)
    weight = onednn.PACK_CONVOLUTION(weight, *settings)
    if addend is None:
        return onednn.CONVOLUTION(x, weight, bias, *settings, "none", [], "")
    return onednn.CONVOLUTION_AND_SUM(
        x, addend, weight, bias, *settings, "add", None, None, [], None
    )


def _match(choose: Callable[[Geometry], Choice | None], site: Site, node: fx.Node) -> Match | None:
    a, shape = arguments(node), value(node).shape
    plain = len(shape) == 4 and shape.numel() and are_float32(node) and not a["transposed"]
    if not plain or not _are_frozen(site, a["weight"], a["bias"]) or node in site.frozen:
        return None
    g = Geometry.of(a, value(a["input"]).shape)
    if not g.multiplications or (found := choose(g)) is None:
        return None
    method, share = found
    norm, last = _norm_after(site, node) or ({}, node)
    epilogue = with_sum(site, last, 3)
    if method is not None:  # oneDNN's would hide NaN.
        epilogue = with_activation(site, epilogue, 3)
    last, x = epilogue.result, a["input"]
    if method == Method.WINDOWS and g.has_few_channels and x.target is aten.clone.default:
        x = x.args[0]  # Padding puts the channels last as well.

    def convolve(x: Tensor, addend: Any, weight: Tensor, bias: Any, *statistics: Any) -> Tensor:
        if norm:
            weight, bias = _folded(weight, bias, norm["eps"], *statistics)
        addend = None if addend is None else addend.reshape(shape)
        if method is None:
            y = _with_onednn(g, x, weight, bias, addend)
        else:
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            y = frozen_convolution(g, method, epilogue.activation, x, weight, bias, addend)
        return with_strides_of(last, y.reshape(value(last).shape))

    moved = 2 * bool(norm) * new_bytes(node) + epilogue.bytes_saved + 2 * value(a["weight"]).nbytes
    saving = (1 - share) * g.multiplications * MULTIPLICATION + moved * BYTE
    operands = [x, epilogue.addend, a["weight"], a["bias"], *map(norm.get, _STATISTICS)]
    return Match(operands, [last], convolve, saving)


def _row(name: str, choose: Any, error: float, *libraries: Any) -> Row:
    find = at(aten.convolution.default)(partial(_match, choose))
    return Row(name, Stage.ROUTINE, find, error, libraries)


ROWS = [
    _row("packed convolution", _by_onednn, 3e-6),
    _row("frozen convolution", _by_windows, 3e-6, LIBRARY),
    _row("frozen Winograd convolution", _by_winograd, 1e-5, LIBRARY),
]
