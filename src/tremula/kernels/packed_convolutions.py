"""Gives a convolution with frozen weights its batch norm, its residual sum and its clamp.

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
from tremula.kernels.frozen_convolutions import LIBRARY, frozen_convolution, pack_convolution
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
_RESHAPES = (aten.reshape, aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze)
_STATISTICS = ("running_mean", "running_var", "weight", "bias")
_CLAMPS = {
    aten.relu.default: (),
    aten.clamp.default: ("min", "max"),
    aten.hardtanh.default: ("min_val", "max_val"),
}
Method = tuple[str, float]
"""Its name, and its share of the time that PyTorch's operator takes."""


def _are_frozen(site: Site, *nodes: fx.Node | None) -> bool:
    return all(node is None or node in site.frozen for node in nodes)


def _next(site: Site, node: fx.Node, target: Any) -> tuple[fx.Node, fx.Node] | None:
    """The only reader of ``node``, if it is a ``target``, and the view that it reads."""
    images = value(node).shape[-3:]
    while user := site.only_user(node):
        if user.target is target:
            return user, node
        reshapes = getattr(user.target, "overloadpacket", None) in _RESHAPES
        if not reshapes or value(user).shape[-3:] != images:
            break
        node = user
    return None


def _norm_after(site: Site, node: fx.Node) -> tuple[dict[str, Any], fx.Node] | None:
    if (found := _next(site, node, aten.native_batch_norm.default)) is None:
        return None
    norm, used = arguments(found[0]), results(found[0])
    foldable = not norm["training"] and _are_frozen(site, *(norm[name] for name in _STATISTICS))
    return (norm, used[0]) if foldable and value(found[1]).dim() == 4 and [*used] == [0] else None


def _sum_after(site: Site, node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The sum, and its other operand."""
    if (found := _next(site, node, aten.add.Tensor)) is None or found[0].kwargs:
        return None
    total, own = found
    for other in total.all_input_nodes:
        # Of two convolutions that meet in a sum, the later one takes it.
        if other < own and value(other).shape == value(own).shape and are_float32(other):
            return total, other
    return None


def _folded(weight: Tensor, bias: Tensor | None, eps: float, *norm: Any) -> tuple[Tensor, Tensor]:
    mean, variance, gain, offset = norm
    scale = (variance + eps).rsqrt()
    scale = scale if gain is None else scale * gain
    shift = (-mean if bias is None else bias - mean) * scale
    return weight * scale.view(-1, 1, 1, 1), shift if offset is None else shift + offset


def _clamp_after(site: Site, node: fx.Node) -> tuple[fx.Node, tuple[Any, Any]] | None:
    for target, names in _CLAMPS.items():
        if found := _next(site, node, target):
            a = arguments(found[0])
            return found[0], (a[names[0]], a[names[1]]) if names else (0, None)
    return None


def _by_onednn(g: Geometry) -> Method | None:
    return ("onednn", 0.75) if onednn.is_available() else None


def _by_windows(g: Geometry) -> Method | None:
    if g.groups == 1:
        return "windows", 0.7
    return ("depthwise", 0.0) if g.groups == g.input[1] == g.weight[0] else None


def _by_winograd(g: Geometry) -> Method | None:
    if (*g.weight[2:], *g.stride, g.groups) != (3, 3, 1, 1, 1):
        return None
    filters, channels = g.weight[:2]
    # The packed weights are four times as large, and a few patches cannot hide reading them.
    products = max(g.patches, 4 * BYTE / MULTIPLICATION) * channels * filters
    share = 36 * (products + 20 * g.patches * (channels + filters)) / g.multiplications
    return ("winograd", 0.7 * share) if share < 0.9 else None


def _with_onednn(g: Geometry, x: Tensor, weight: Tensor, bias: Any, addend: Any) -> Tensor:
    settings = (g.padding, g.stride, g.dilation, g.groups)
    weight = onednn.PACK_CONVOLUTION(weight, *settings)
    if addend is None:
        return onednn.CONVOLUTION(x, weight, bias, *settings, "none", [], "")
    return onednn.CONVOLUTION_AND_SUM(
        x, addend, weight, bias, *settings, "add", None, None, [], None
    )


def _match(choose: Callable[[Geometry], Method | None], site: Site, node: fx.Node) -> Match | None:
    a, shape = arguments(node), value(node).shape
    plain = len(shape) == 4 and shape.numel() and are_float32(node) and not a["transposed"]
    if not plain or not _are_frozen(site, a["weight"], a["bias"]) or node in site.frozen:
        return None
    g = Geometry.of(a, value(a["input"]).shape)
    if not g.multiplications or (found := choose(g)) is None:
        return None
    method, share = found
    norm, last = _norm_after(site, node) or ({}, node)
    last, other = _sum_after(site, last) or (last, None)
    clamp = None if method == "onednn" else _clamp_after(site, last)  # oneDNN's would hide NaN.
    last, bounds = clamp or (last, (None, None))

    def convolve(x: Tensor, addend: Any, weight: Tensor, bias: Any, *statistics: Any) -> Tensor:
        if norm:
            weight, bias = _folded(weight, bias, norm["eps"], *statistics)
        addend = None if addend is None else addend.reshape(shape)
        if method == "onednn":
            y = _with_onednn(g, x, weight, bias, addend)
        else:
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            operands = x, pack_convolution(weight, method), bias, addend, method, *bounds
            y = frozen_convolution(*operands, g.groups, g.weight, *g.settings[:3])
        return with_strides_of(last, y.reshape(value(last).shape))

    passes = 2 * sum(map(bool, (norm, other, clamp)))
    moved = passes * new_bytes(node) + 2 * value(a["weight"]).nbytes
    saving = (1 - share) * g.multiplications * MULTIPLICATION + moved * BYTE
    operands = [a["input"], other, a["weight"], a["bias"], *map(norm.get, _STATISTICS)]
    return Match(operands, [last], convolve, saving)


def _row(name: str, choose: Any, error: float, *libraries: Any) -> Row:
    find = at(aten.convolution.default)(partial(_match, choose))
    return Row(name, Stage.ROUTINE, find, error, libraries)


ROWS = [
    _row("packed convolution", _by_onednn, 3e-6),
    _row("frozen convolution", _by_windows, 3e-6, LIBRARY),
    _row("frozen Winograd convolution", _by_winograd, 1e-5, LIBRARY),
]
