"""Attention, with its projections, padding masks and caches."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.kernels import decoding
from tremula.onnx._node import Node
from tremula.onnx._operators.common import as_type, scalar
from tremula.onnx._operators.rotary import angles_at, rotate
from tremula.onnx._table import Only, microsoft_row

_COMMON = {"num_heads": None, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
SELF_ATTENTION = {
    **_COMMON,
    "qkv_hidden_sizes": None,
    **dict.fromkeys(("do_rotary", "past_present_share_buffer", "rotary_embedding_dim"), Only(0)),
}


def _refuse(node: Node, first: int, inputs: tuple[Any, ...]) -> None:
    pairs = enumerate(zip(node.proto.input[first:], inputs, strict=False), first)
    if given := {index: name for index, (name, item) in pairs if item is not None}:
        raise ValueError(f"the optional inputs {given} are not supported")


def _heads(x: Tensor, count: int) -> Tensor:
    return x.unflatten(2, (count, -1)).transpose(1, 2)


def _visible_keys(mask: Tensor, batch: int, length: int) -> Tensor:
    """From a mask, from each sample's length, or from their ends and then their starts."""
    if mask.dim() in (2, 3):
        return (mask > 0)[:, None, None] if mask.dim() == 2 else (mask > 0)[:, None]
    if mask.shape not in ((batch,), (2 * batch,)):
        raise ValueError(f"a padding mask of shape {list(mask.shape)} is not supported")
    ends, *starts = mask.reshape(-1, batch, 1, 1, 1)
    keys = torch.arange(length)
    return (keys < ends) & (keys >= starts[0]) if starts else keys < ends


def _attend(
    node: Node, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    if mask is not None:
        hidden = ~_visible_keys(mask, len(query), keys)
        padding = hidden.to(query.dtype) * node["mask_filter_value"]
        bias = padding if bias is None else bias + padding
    causal = bool(node["unidirectional"]) and queries > 1
    if causal and (bias is not None or queries != keys):
        future = torch.arange(keys) > torch.arange(keys - queries, keys)[:, None]
        bias, causal = (
            torch.where(future, -torch.inf, query.new_zeros(()) if bias is None else bias),
            False,
        )
    result = F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=causal, scale=node["scale"] or None
    )
    return result.transpose(1, 2).flatten(2)


def attend_to_self(
    node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> Any:
    parts = projected.split(node.get("qkv_hidden_sizes") or projected.shape[2] // 3, 2)
    query, key, value = (_heads(part, node["num_heads"]) for part in parts)
    if past is not None:
        key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
    result = _attend(node, query, key, value, mask, bias)
    return result if node.outputs < 2 else (result, torch.stack([key, value]))


@microsoft_row("Attention", attributes=SELF_ATTENTION)
def attention(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *others: Any,
) -> Any:
    _refuse(node, 6, others)
    return attend_to_self(node, F.linear(x, weight.t(), bias), mask, past, score_bias)


@microsoft_row("MultiHeadAttention", attributes=_COMMON)
def multi_head_attention(
    node: Node,
    query: Tensor,
    key: Any = None,
    value: Any = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Any = None,
    *others: Any,
) -> tuple[Tensor, ...]:
    _refuse(node, 8, others)
    if key is None:
        query, key, value = (part.flatten(2) for part in query.unbind(3))
    elif value is None:
        key, value = (part.flatten(2) for part in key.unbind(3))
    width = query.shape[2]
    biases = [None] * 3 if bias is None else bias.split([width, width, len(bias) - 2 * width])
    # Keys and values that have their heads apart come from a cache, with their bias in them.
    query, key, value = (
        x if x.dim() == 4 else _heads(x if offset is None else x + offset, node["num_heads"])
        for x, offset in zip((query, key, value), biases, strict=True)
    )
    if past_key is not None:
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    return _attend(node, query, key, value, mask, score_bias), key, value


def _appended(past: Tensor | None, new: Tensor, positions: Tensor, length: int) -> Tensor:
    """A cache in which each sample's new entries follow its old ones, and zeros follow them."""
    if past is None:
        kept = new.new_zeros(*new.shape[:2], length, new.shape[3])
    else:
        old = torch.arange(length)[:, None] < positions[:, None, :1, None]
        kept = torch.where(old, F.pad(past, (0, 0, 0, length - past.shape[2])), 0)
    return kept.scatter(2, positions[:, None, :, None].expand(new.shape), new)


def _attend_by_products(
    node: Node, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, sinks: Tensor | None
) -> Tensor:
    """With capped scores, or with a sink: one more score for each head, whose value is zero."""
    groups = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(groups, 1) for x in (key, value))
    scores = query @ key.mT * (node["scale"] or query.shape[3] ** -0.5)
    if cap := node["softcap"]:
        scores = cap * torch.tanh(scores / cap)
    scores = scores + bias
    if sinks is None:
        return scores.softmax(3) @ value
    sinks = as_type(sinks, scores.dtype).reshape(-1, 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, sinks], 3).softmax(3)[..., :-1] @ value


def _can_decode(node: Node, parts: list[Tensor], caches: list[Tensor], tables: list[Any]) -> bool:
    """Whether the kernel for one token can take these queries, keys and values."""
    batch, groups, _, width = caches[0].shape
    sizes = [node["num_heads"] * width, groups * width, groups * width]
    wanted = [(batch, 1, size) for size in (sizes if len(parts) > 1 else [sum(sizes)])]
    fits = groups == node["kv_num_heads"] and [x.shape for x in parts] == wanted
    return fits and caches[0].numel() > 0 and decoding.can_take(*parts, *caches, *tables)


@microsoft_row(
    "GroupQueryAttention",
    static=("total_sequence_length",),
    attributes={
        **dict.fromkeys(("num_heads", "kv_num_heads"), None),
        **dict.fromkeys(("do_rotary", "rotary_interleaved", "scale", "softcap"), 0),
        **dict.fromkeys(("local_window_size", "smooth_softmax"), -1),
        **dict.fromkeys(("qk_output", "sliding_window_cache", "kv_cache_bit_width"), Only(0)),
        **dict.fromkeys(("k_quant_type", "v_quant_type"), Only("NONE")),
        "causal": Only(1),
        "qk_norm_epsilon": None,  # It goes with inputs that are refused.
    },
)
def group_query_attention(
    node: Node,
    query: Tensor,
    key: Any,
    value: Any,
    past_key: Tensor | None,
    past_value: Any,
    last_positions: Tensor,
    total_sequence_length: Any,
    cos: Any = None,
    sin: Any = None,
    rotary_positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *others: Any,
) -> tuple[Tensor, ...]:
    _refuse(node, 12, others)
    total, cached = scalar(total_sequence_length), 0 if past_key is None else past_key.shape[2]
    batch, steps, _ = query.shape
    unpadded = node.known(5) in ([total - 1] * batch, [[total - 1]] * batch)
    plain = cached + steps == total and (unpadded or not cached)
    window, scale = node["local_window_size"], node["scale"] or None
    if sinks is None and node["smooth_softmax"] == 1:
        sinks = query.new_zeros(1)
    special = sinks is not None or bool(node["softcap"])
    causal = plain and steps in (1, total) and not (special or 0 <= window < total) and bias is None
    if causal and past_key is not None and rotary_positions is None:
        parts, caches = [query] if key is None else [query, key, value], [past_key, past_value]
        tables = [cos, sin] if node["do_rotary"] else []
        if _can_decode(node, parts, caches, tables):
            token = query if key is None else torch.cat(parts, 2)
            settings = bool(node["rotary_interleaved"]), scale or past_key.shape[3] ** -0.5
            return decoding.decode(token, *caches, *(tables or [None] * 2), *settings)
    counts = [node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]]
    if key is None:
        query, key, value = _heads(query, sum(counts)).split(counts, 1)
    else:
        query, key, value = map(_heads, (query, key, value), counts)
    positions = torch.arange(steps).expand(batch, steps)
    if steps != total:  # Otherwise it is the prompt, which starts at 0 however it is padded.
        positions = positions + (last_positions.reshape(batch, 1) + 1 - steps)
    if node["do_rotary"]:
        angles = angles_at(
            node, positions if rotary_positions is None else rotary_positions, cos, sin
        )
        cos, sin = (part[:, None] for part in angles)
        query, key = (rotate(x, cos, sin, node["rotary_interleaved"]) for x in (query, key))
    if not plain:
        key = _appended(past_key, key, positions, max(total, cached))
        value = _appended(past_value, value, positions, max(total, cached))
    elif past_key is not None and cached:
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    if not causal:
        ages = positions[:, None, :, None] - torch.arange(total)
        hidden = (ages < 0) | (ages >= window) if window >= 0 else ages < 0
        bias = torch.where(
            hidden, -torch.inf, query.new_zeros(()) if bias is None else bias[..., :total]
        )
    operands = query, key[:, :, :total], value[:, :, :total], bias
    if special:
        result = _attend_by_products(node, *operands, sinks)  # type: ignore[arg-type]
    else:
        result = F.scaled_dot_product_attention(
            *operands,
            is_causal=causal and steps > 1,
            scale=scale,
            enable_gqa=counts[0] != counts[1],
        )
    return result.transpose(1, 2).flatten(2), key, value
