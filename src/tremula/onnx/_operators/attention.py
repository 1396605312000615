"""Attention's common forms, as one fused call. The rest use the schema's function body."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._node import Node
from tremula.onnx._table import row


@row("Attention")
def attention(
    node: Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Any = None,
    *others: Any,
) -> Any:
    windowed = max(node.get("left_window_size", -1), node.get("right_window_size", -1)) >= 0
    special = windowed or node.get("softcap") or node.get("softmax_precision") or node.outputs > 3
    if special or any(item is not None for item in others):
        return NotImplemented
    cached = 0 if past_key is None else past_key.shape[2]
    if mask is not None:
        usable = mask.dtype in (query.dtype, torch.bool)
        if mask.dim() < 2 or mask.shape[-1] != cached + key.shape[-2] or not usable:
            return NotImplemented
    packed, causal = query.dim() == 3, bool(node["is_causal"])
    if packed:
        query = query.unflatten(2, (node["q_num_heads"], -1)).transpose(1, 2)
        key = key.unflatten(2, (node["kv_num_heads"], -1)).transpose(1, 2)
        value = value.unflatten(2, (node["kv_num_heads"], -1)).transpose(1, 2)
    if past_key is not None:
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    if causal and (cached or mask is not None):
        seen = torch.arange(key.shape[2]) <= torch.arange(cached, cached + query.shape[2])[:, None]
        if mask is None or mask.dtype == torch.bool:
            mask = seen if mask is None else seen & mask
        else:
            mask = torch.where(seen, mask, -torch.inf)
        causal = False
    grouped = query.shape[1] != key.shape[1]
    result = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=node.get("scale"), enable_gqa=grouped
    )
    return result.transpose(1, 2).flatten(2) if packed else result, key, value
