"""Recognises the parts of a chain in a forward graph."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from tremula.graph import value
from tremula.kernels.chains.operators import Activation, Axis, Kind
from tremula.kernels.chains.passes import Layer, Norm, Over, Weights
from tremula.kernels.rows import Site, are_float32, arguments, results
from tremula.ops import primitives

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.alias.default)
_MOST_POINTWISE_WEIGHTS = 1 << 18
"""With more, a strip of rows and the weights overflow the cache, and a plain product is faster."""
_MOST_WEIGHTS_PER_ROW = 128
"""Each thread sums a whole gradient of the weights, which few rows do not pay for."""
_FEWEST_POINTWISE_PIXELS = 16
_ACTIVATIONS: dict[Any, Any] = {
    aten.relu.default: lambda a: (Kind.RELU,),
    aten.hardtanh.default: lambda a: (Kind.CLAMP, a["min_val"], a["max_val"]),
    aten.leaky_relu.default: lambda a: (Kind.LEAKY, a["negative_slope"]),
    aten.silu.default: lambda a: (Kind.SILU,),
    aten.hardswish.default: lambda a: (Kind.HARDSWISH,),
    aten.gelu.default: lambda a: (Kind.GELU if a["approximate"] == "none" else Kind.GELU_TANH,),
}


class FoundLayer(NamedTuple):
    operand: fx.Node
    result: fx.Node
    layer: Layer
    window: tuple[Axis, ...] = ()
    weights: Weights = Weights()


class FoundNorm(NamedTuple):
    operand: fx.Node
    result: fx.Node
    norm: Norm
    weights: Weights
    statistics: Sequence[fx.Node | None]
    """The readers of the mean and the variance, if they are measured."""


def shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(value(node).shape)


def _is_map(node: Any) -> bool:
    if not isinstance(node, fx.Node):
        return False
    return are_float32(node) and value(node).dim() >= 2 and value(node).numel() > 0


def layer_at(site: Site, node: fx.Node) -> FoundLayer | None:
    if node.target is aten.convolution.default:
        found = _convolution(site, node, arguments(node))
    elif node.target is aten.max_pool2d_with_indices.default:
        found = _max_pool(node, arguments(node))
    else:
        return None
    usable = found and _is_map(found.operand) and _is_map(found.result)
    return found if found and usable and _are_shared(site, found.weights) else None


def _are_shared(site: Site, weights: Weights) -> bool:
    return are_float32(*weights) and not any(x in site.varying for x in weights)


def _window(result: fx.Node, *settings: Sequence[int]) -> tuple[Axis, ...]:
    """From the taps, stride, padding and dilation. A sequence is a map of one line."""
    sizes = shape(result)[2:]
    axes = zip(sizes, *([*x] * (len(sizes) // len(x)) for x in settings), strict=True)
    return (Axis(), *(Axis(*axis) for axis in axes))[-2:]


def _convolution(site: Site, node: fx.Node, a: dict[str, Any]) -> FoundLayer | None:
    x, weights = a["input"], Weights(a["weight"], a["bias"])
    outputs, inputs, *taps = shape(a["weight"])
    if a["transposed"]:
        return None
    if inputs == 1 and outputs == a["groups"] > 1 and len(taps) <= 2:
        window = _window(node, taps, a["stride"], a["padding"], a["dilation"])
        return FoundLayer(x, node, Layer.DEPTHWISE, window, weights)
    plain = {*taps, *a["stride"], a["groups"]} == {1} and not any(a["padding"])
    pixels = math.prod(shape(x)[2:])
    most = min(_MOST_POINTWISE_WEIGHTS, _MOST_WEIGHTS_PER_ROW * site.lanes * shape(x)[0] * pixels)
    suits = outputs * inputs <= most and pixels >= _FEWEST_POINTWISE_PIXELS
    return FoundLayer(x, node, Layer.POINTWISE, (), weights) if plain and suits else None


def _max_pool(node: fx.Node, a: dict[str, Any]) -> FoundLayer | None:
    used = results(node)
    if set(used) != {0} or len(shape(used[0])) != 4:
        return None
    taps = a["kernel_size"]
    settings = (taps, a["stride"] or taps, a["padding"], a["dilation"])
    window = _window(used[0], *([x] if isinstance(x, int) else x for x in settings))
    return FoundLayer(a["self"], used[0], Layer.MAX_POOL, window)


def norm_at(site: Site, node: fx.Node) -> FoundNorm | None:
    known = (primitives.batch_norm.default, aten.native_group_norm.default)
    if node.target not in (*known, aten.native_batch_norm.default):
        return None
    a, used, x = arguments(node), results(node), node.all_input_nodes[0]
    if 0 not in used or not _is_map(x):
        return None
    weights = Weights(scale=a["weight"], shift=a["bias"])
    if node.target is primitives.batch_norm.default:
        norm = Norm(Over.LANE, shape(x)[1], a["eps"])
        found = FoundNorm(x, used[0], norm, weights, [used.get(1), used.get(2)])
        found = _instance_norm(site, found) or found
    elif len(used) > 1:
        return None
    elif node.target is aten.native_group_norm.default:
        found = FoundNorm(x, used[0], Norm(Over.IMAGE, a["group"], a["eps"]), weights, [None] * 2)
    else:
        weights = weights._replace(mean=a["running_mean"], variance=a["running_var"])
        # Without a backward pass, the statistics are better folded into the weights.
        if a["training"] or used[0] not in site.differentiated:
            return None
        if weights.mean in site.differentiated or weights.variance in site.differentiated:
            return None
        found = FoundNorm(x, used[0], Norm(Over.NOTHING, shape(x)[1], a["eps"]), weights, [])
    return found if _are_shared(site, found.weights) else None


def _instance_norm(site: Site, found: FoundNorm) -> FoundNorm | None:
    """PyTorch makes it a batch normalisation of one image, which has all images' channels."""
    result = site.only_user(found.result)
    if found.operand.target not in _VIEWS or result is None or result.target not in _VIEWS:
        return None
    x = found.operand.all_input_nodes[0]
    if len(shape(x)) < 3 or shape(result) != shape(x):
        return None
    images, channels, *sizes = shape(x)
    if shape(found.operand) != (1, images * channels, *sizes):
        return None
    for repeated in filter(None, found.weights):
        if repeated.target is not aten.repeat.default or shape(repeated.args[0]) != (channels,):
            return None
    weights = Weights(*(repeated and repeated.args[0] for repeated in found.weights))
    norm = Norm(Over.IMAGE, channels, found.norm.eps)
    return FoundNorm(x, result, norm, weights, found.statistics)


def last_alias(site: Site, node: fx.Node) -> fx.Node:
    """The end of a run of views that change nothing, such as operators in place leave behind."""
    last = node
    while (user := site.only_user(node)) and user.target in _VIEWS:
        node = user
        last = node if shape(node) == shape(last) else last
    return last


def activation_at(node: fx.Node | None) -> Activation | None:
    if node is None or node.target not in _ACTIVATIONS:
        return None
    kind, *numbers = _ACTIVATIONS[node.target](arguments(node))
    usable = all(map(math.isfinite, numbers)) and numbers == sorted(numbers)
    return Activation(int(kind), *map(float, numbers)) if usable else None


def other_operand(node: fx.Node | None, operator: Any, x: fx.Node) -> fx.Node | None:
    """What ``node`` combines ``x`` with, if by ``operator`` and without changing its form."""
    if node is None or node.target is not operator or node.kwargs.get("alpha", 1) != 1:
        return None
    others = [each for each in node.args if each is not x]
    if len(others) != 1 or len(node.args) != 2 or not _is_map(others[0]):
        return None
    return others[0] if shape(node) == shape(x) else None  # type: ignore[return-value]


def is_per_image(factor: fx.Node, x: fx.Node, channels: Sequence[int]) -> bool:
    """Whether ``factor`` has a row for each image of ``x``, of any of these widths."""
    return shape(factor) in [(shape(x)[0], n, *[1] * (len(shape(x)) - 2)) for n in channels]


def is_mean_over_pixels(node: fx.Node) -> bool:
    if node.target is not aten.mean.dim or node.kwargs.get("dtype"):
        return False
    rank = len(shape(node.all_input_nodes[0]))
    axes = sorted(axis % rank for axis in arguments(node)["dim"] or ())
    return rank > 2 and axes == list(range(2, rank))
