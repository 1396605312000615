"""Finds attention in a forward graph: PyTorch's kernel, or two products around a softmax."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels.attention import LIBRARY, Attention, Settings
from tremula.kernels.cuda import attention as cuda
from tremula.kernels.random_numbers import as_uniform
from tremula.kernels.rows import (
    BYTE,
    CALL,
    MULTIPLICATION,
    Match,
    Row,
    Site,
    Stage,
    are_float32,
    arguments,
    at,
)

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_COPIES = (*_VIEWS, aten.expand.default, aten.clone.default, aten.alias.default)
_MULTIPLY, _DIVIDE = (aten.mul.Tensor, aten.mul.Scalar), (aten.div.Tensor, aten.div.Scalar)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_CONSTANTS = (aten.scalar_tensor.default, aten.full.default)
_KEEPS_BELOW = {aten.lt.Scalar: True, aten.ge.Scalar: False}


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(value(node).shape)


def _source(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def _regroups(node: fx.Node) -> bool:
    """Whether a node has its operand's matrices, in the same order."""
    if node.target not in _COPIES:
        return False
    old, new = _shape(_source(node)), _shape(node)
    return old[-2:] == new[-2:] and math.prod(old) == math.prod(new)


def _swaps(node: fx.Node, first: int, second: int) -> bool:
    if node.target not in (aten.transpose.int, aten.permute.default):
        return False
    rank = len(_shape(node))
    if node.target is aten.transpose.int:
        return {axis % rank for axis in node.args[1:]} == {first % rank, second % rank}  # type: ignore[operator]
    order = list(range(rank))
    order[first], order[second] = order[second], order[first]
    return [axis % rank for axis in arguments(node)["dims"]] == order


def _factor(node: fx.Node) -> float | None:
    """The number by which a node multiplies its operand."""
    number = _number(node.args[1]) if node.target in (*_MULTIPLY, *_DIVIDE) else None
    if not number or not math.isfinite(number) or not are_float32(_source(node)):
        return None
    return number if node.target in _MULTIPLY else 1 / number


def _number(x: Any) -> float | None:
    if isinstance(x, fx.Node) and x.target in _CONSTANTS and not _shape(x):
        exact = are_float32(x) or (value(x).is_floating_point() and x.args[-1] in (0, -math.inf))
        x = x.args[-1] if exact else None
    return x if isinstance(x, int | float) else None


@dataclass
class _Operand:
    """``factor * node``, perhaps transposed, before any copies that PyTorch's products needed."""

    node: fx.Node
    factor: float = 1.0
    transposed: bool = False

    @classmethod
    def of(cls, node: fx.Node, lead: tuple[int, ...], scales: bool = True) -> "_Operand":
        """Goes back no further than the last form whose axes of heads can become ``lead``."""
        best = found = cls(node)
        while True:
            node, factor = found.node, _factor(found.node) if scales else None
            if factor is None and not _regroups(node) and not _swaps(node, -1, -2):
                return best
            swapped = found.transposed ^ _swaps(node, -1, -2)
            found = cls(_source(node), found.factor * (factor or 1), swapped)
            if _shape(found.node)[:-2] == lead or _shape(best.node)[:-2] != lead:
                best = found

    def before_repetition(self, batch: int) -> fx.Node | None:
        """The operand of ``repeat_interleave`` on the heads, which is what ``repeat_kv`` does."""
        node = self.node
        while _regroups(node):
            node = _source(node)
        if node.target is not aten.expand.default or len(shape := _shape(node)) != 5:
            return None
        node = _source(node)
        return node if _shape(node) == (batch, shape[1], 1, *shape[3:]) else None


@dataclass
class _Form:
    """What has been found of one attention. ``lead`` is the shape of its batch and heads."""

    settings: dict[str, Any]
    lead: tuple[int, ...]
    on_gpu: bool = False
    biases: list[fx.Node] = field(default_factory=list)
    visible: fx.Node | None = None
    inverted: bool = False
    seed: fx.Node | None = None
    narrow: bool = False
    """Whether the operands and the result are rounded to bfloat16, around a kernel of float32."""

    def add_bias(self, bias: fx.Node) -> None:
        """PyTorch turns a Boolean mask into a bias for each layer. The mask itself is cheaper."""
        hides = bias.target is aten.where.self and [*map(_number, bias.args[1:])] == [0, -math.inf]
        if (
            hides
            and _is_causal(_source(bias))
            and self.settings.get("fill", -math.inf) == -math.inf
        ):
            self.settings["causal"] = True
        elif hides and self.visible is None:
            self.visible = _source(bias)
        else:
            self.biases.append(bias)

    def match(self, site: Site, nodes: list[fx.Node], result: fx.Node, gain: float) -> Match | None:
        """``nodes`` are the query, the key and the value, and ``gain`` is for each score."""
        if not (self.narrow or are_float32(*nodes)) or not all(value(x).numel() for x in nodes):
            return None
        deep = max(_shape(nodes[0])[-1], _shape(nodes[2])[-1]) > cuda.DEEPEST
        if deep if self.on_gpu else not (self.narrow or are_float32(*self.biases)):
            return None
        lead = (*self.lead, 1, 1)[:2]
        scores = math.prod(lead) * _shape(nodes[0])[-2] * _shape(nodes[2])[-2]
        gain += 0.15 * 3.5 * (_shape(nodes[0])[-1] + _shape(nodes[2])[-1]) * MULTIPLICATION
        operands = [
            _Operand.of(
                _unrounded(node) if self.narrow else node,
                _shape(node)[:-2] if len(_shape(node)) == 4 else self.lead,
                scales=index < 2 and not self.narrow,
            )
            for index, node in enumerate(nodes)
        ]
        query, key, values = operands
        key.transposed ^= self.settings.pop("key_transposed", False)
        self.settings["scale"] *= query.factor * key.factor
        shared = [x.before_repetition(lead[0]) for x in (key, values)]
        if shared[0] and shared[1] and _shape(shared[0])[:2] == _shape(shared[1])[:2]:
            key.node, values.node = shared[0], shared[1]
        result = _unwidened(site, operands, result) if self.on_gpu else result
        output = _merged_heads(site, result, lead) or result
        settings, rank = Settings(**self.settings), len(self.lead)

        def as_scores(x: Tensor) -> Tensor:
            x = x.reshape(len(x), *[1] * (rank + 3 - x.dim()), *x.shape[1:])
            return x.reshape(len(x), *(*x.shape[1:-2], 1, 1)[:2], *x.shape[-2:])

        def attend(*tensors: Any) -> Tensor:
            heads = []
            for operand, x in zip(operands, tensors, strict=False):
                x = x.bfloat16().float() if self.narrow else x
                x = x.reshape(len(x), lead[0], -1, *x.shape[-2:])
                heads.append(x.mT if operand.transposed else x)
            visible, seeds, *biases = tensors[3:]
            if visible is not None:
                visible = as_scores(~visible if self.inverted else visible)
            biases = [as_scores(bias.float() if self.narrow else bias) for bias in biases]
            bias = sum(biases[1:], biases[0]) if biases else None
            attention = _on_gpu if self.on_gpu else Attention.apply
            found = attention(*heads, bias, visible, seeds, settings)
            found = found if output is result else found.transpose(2, 3)
            found = found.bfloat16() if self.narrow else found
            return found.reshape(len(found), *_shape(output))

        inputs = [*(x.node for x in operands), self.visible, self.seed, *self.biases]
        calls = 5 if result in site.differentiated else 2
        return Match(inputs, [output], attend, site.lanes * scores * gain - calls * CALL)


def _is_causal(mask: fx.Node) -> bool:
    if mask.target is not aten.tril.default or arguments(mask)["diagonal"]:
        return False
    return _source(mask).target is aten.ones.default and min(_shape(mask)[-2:]) > 1


def _unrounded(node: fx.Node) -> fx.Node:
    """Autocast rounds the keys after they have been repeated for each head of a group."""
    rounds = node.target is aten._to_copy.default and are_float32(_source(node))
    return _source(node) if rounds else node


def _unwidened(site: Site, operands: list[_Operand], result: fx.Node) -> fx.Node:
    """Capture sees attention in half as a CPU computes it, in float32. Steps over those casts."""
    last = site.only_user(result)
    while last and _regroups(last):
        last = site.only_user(last)
    casts = []
    for operand in operands:
        casts.append(operand.node)
        while _regroups(casts[-1]) or casts[-1].target is aten.unsqueeze.default:
            casts[-1] = _source(casts[-1])
    if last is None or any(node.target is not aten._to_copy.default for node in (last, *casts)):
        return result
    types = {value(node).dtype for node in (last, *map(_source, casts))}
    if types not in ({torch.half}, {torch.bfloat16}):
        return result
    for operand, cast in zip(operands, casts, strict=True):
        operand.node = _source(cast)
    return last


def _on_gpu(*operands: Any) -> Tensor:
    """NVIDIA's kernels where they mean the same. Their dropout would draw other numbers."""
    *heads, bias, visible, seeds, settings = operands
    if seeds is not None or bias is not None or visible is not None:
        return Attention.apply(*operands)
    query, key, values = (x.flatten(0, 1) for x in heads)
    found = F.scaled_dot_product_attention(
        query,
        key,
        values,
        is_causal=settings.causal,
        scale=settings.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return found.unflatten(0, heads[0].shape[:2])


def _merged_heads(site: Site, result: fx.Node, lead: tuple[int, ...]) -> fx.Node | None:
    """The copy that puts a result's rows before its heads, where they are already."""
    node = site.only_user(result)
    while node and _regroups(node):
        node = site.only_user(node)
    if node and _swaps(node, 1, 2) and _shape(_source(node))[:-2] == lead:
        copy = site.only_user(node)
        return copy if copy and copy.target is aten.clone.default else None
    return None


def _has_matrix_unit() -> bool:
    """With AMX, PyTorch's products of bfloat16 are several times as fast as any of float32."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


@at(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _kernel(site: Site, node: fx.Node) -> Match | None:
    a, result = arguments(node), site.only_user(node)
    nodes = [a["query"], a["key"], a["value"]]
    if result is None or result.args[1] != 0 or a["dropout_p"]:
        return None
    batch, heads, _, depth = _shape(nodes[0])
    if _shape(nodes[1])[:3] != _shape(nodes[2])[:3] or _shape(nodes[1])[0] != batch:
        return None
    scale = max(depth, 1) ** -0.5 if a["scale"] is None else a["scale"]
    form = _Form({"scale": scale, "causal": a["is_causal"]}, (batch, heads))
    form.narrow = value(nodes[0]).dtype == torch.bfloat16 and not _has_matrix_unit()
    if a["attn_mask"] is not None:
        form.add_bias(a["attn_mask"])
    return form.match(site, nodes, result, 4 * BYTE)


def _read_scores(site: Site, form: _Form, node: fx.Node) -> list[fx.Node] | None:
    """Goes back from the softmax's operand to a product, and returns that product's operands."""
    settings = form.settings
    leads: set[tuple[int, ...]] = set()  # Of the scores, wherever a mask meets them.
    while site.only_user(node) and are_float32(node):
        a, source = arguments(node), None
        unscaled = settings["scale"] == 1
        if len(_shape(node)) == 4 and not leads:
            form.lead = _shape(node)[:-2]
        if _regroups(node):
            source = _source(node)
        elif factor := _factor(node):
            source, settings["scale"] = _source(node), settings["scale"] * factor
        elif node.target is aten.bmm.default:
            return [a["self"], a["mat2"]] if leads <= {form.lead} else None
        elif node.target is aten.baddbmm.default and unscaled and a["beta"] == 1:
            form.add_bias(a["self"])
            form.lead, settings["scale"] = _shape(node)[:-2], a["alpha"]
            return [a["batch1"], a["batch2"]] if leads <= {form.lead} else None
        elif node.target is aten.add.Tensor and unscaled and a["alpha"] == 1:
            source, bias = a["self"], a["other"]
            if not isinstance(bias, fx.Node):
                return None
            form.add_bias(bias)
            form.lead = _shape(node)[:-2]
            leads.add(form.lead)
        elif node.target in (aten.masked_fill.Scalar, aten.where.self) and form.visible is None:
            form.inverted = node.target is aten.masked_fill.Scalar
            fill = _number(a["value" if form.inverted else "other"])
            if fill is None or ((form.biases or "causal" in settings) and fill != -math.inf):
                return None
            source, form.visible = a["self"], a["mask" if form.inverted else "condition"]
            form.lead, settings["fill"] = _shape(node)[:-2], fill * settings["scale"]
            leads.add(form.lead)
        if source is None or value(source).numel() != value(node).numel():
            return None
        node = source
    return None


def _read_dropout(form: _Form, node: fx.Node, weights: fx.Node) -> bool:
    """Whether ``node`` multiplies ``weights`` by which of some random numbers pass a threshold."""
    if node.target is not aten.mul.Tensor or node.args[0] is not weights or form.seed:
        return False
    keep, boost = node.args[1], 1.0
    while isinstance(keep, fx.Node) and _shape(keep) == _shape(weights):
        if keep.target in _KEEPS_BELOW:
            draws = as_uniform(_source(keep))
            form.seed = draws.key if draws and draws.shape == _shape(weights) else None
            form.settings |= {"threshold": keep.args[1], "keeps_below": _KEEPS_BELOW[keep.target]}
            form.settings["boost"] *= boost
            return form.seed is not None and 0 <= form.settings["threshold"] <= 1
        widens = keep.target is aten._to_copy.default and are_float32(keep)
        if not (widens or keep.target is aten.detach.default or _factor(keep)):
            return False
        keep, boost = _source(keep), boost * (_factor(keep) or 1)
    return False


def _products(site: Site, node: fx.Node, on_gpu: bool = False) -> Match | None:
    scores, axis = node.all_input_nodes[0], arguments(node)["dim"]
    rank = len(_shape(node))
    if rank not in (3, 4) or axis % rank != rank - 1 or not are_float32(node):
        return None
    settings = {"scale": 1.0, "boost": 1.0, "key_transposed": True}
    safe = node.target is aten._safe_softmax.default
    form = _Form(settings | {"safe": safe}, _shape(node)[:-2], on_gpu)
    if (nodes := _read_scores(site, form, scores)) is None or len(form.lead) not in (1, 2):
        return None
    weights = node
    while (user := site.only_user(weights)) and user.target is not aten.bmm.default:
        if form.seed and (factor := _factor(user)):
            form.settings["boost"] *= factor
        elif not _regroups(user) and not _read_dropout(form, user, weights):
            return None
        weights = user
    if user is None or user.args[1] is weights:
        return None
    return form.match(site, [*nodes, user.all_input_nodes[1]], user, 12 * 4 * BYTE)


ROWS = [
    Row("attention", Stage.FORWARD, _kernel, 5e-6, [LIBRARY]),
    Row("attention from products", Stage.FORWARD, at(*_SOFTMAXES)(_products), 5e-6, [LIBRARY]),
    Row(
        cuda.NAME,
        Stage.FORWARD,
        at(*_SOFTMAXES)(partial(_products, on_gpu=True)),
        5e-6,
        device="cuda",
    ),
]
