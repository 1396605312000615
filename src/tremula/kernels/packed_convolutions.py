"""Gives a convolution with frozen weights its batch norm, its residual sum and its ReLU.

The weights are scaled and packed for oneDNN by operators that ``frozen.hoist`` then takes out.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch import onednn
from tremula.graph import new_bytes, value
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


@at(aten.convolution.default)
def _packed(site: Site, node: fx.Node) -> Match | None:
    a, shape = arguments(node), value(node).shape
    plain = len(shape) == 4 and shape.numel() and are_float32(node) and not a["transposed"]
    fixed = _are_frozen(site, a["weight"], a["bias"]) and node not in site.frozen
    if not (plain and fixed and onednn.is_available()):
        return None
    norm, last = _norm_after(site, node) or ({}, node)
    last, other = _sum_after(site, last) or (last, None)
    relu = _next(site, last, aten.relu.default)
    last = relu[0] if relu else last
    geometry = (a["padding"], a["stride"], a["dilation"], a["groups"])

    def convolve(x: Tensor, addend: Any, weight: Tensor, bias: Any, *statistics: Any) -> Tensor:
        if norm:
            weight, bias = _folded(weight, bias, norm["eps"], *statistics)
        weight = onednn.PACK_CONVOLUTION(weight, *geometry, list(x.shape))
        if addend is None:
            y = onednn.CONVOLUTION(x, weight, bias, *geometry, "relu" if relu else "none", [], "")
        else:
            after: tuple = ("add", None, "relu" if relu else None, [], None)
            addend = addend.reshape(shape)
            y = onednn.CONVOLUTION_AND_SUM(x, addend, weight, bias, *geometry, *after)
        return with_strides_of(last, y.reshape(value(last).shape))

    multiplications = shape.numel() * math.prod(value(a["weight"]).shape[1:])
    passes = 2 * sum(map(bool, (norm, other, relu)))
    moved = passes * new_bytes(node) + 2 * value(a["weight"]).nbytes
    saving = 0.25 * multiplications * MULTIPLICATION + moved * BYTE
    operands = [a["input"], other, a["weight"], a["bias"], *map(norm.get, _STATISTICS)]
    return Match(operands, [last], convolve, saving)


ROWS = [Row("packed convolution", Stage.ROUTINE, _packed, 3e-6)]
