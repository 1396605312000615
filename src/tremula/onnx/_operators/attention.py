"""Attention's common forms, as one fused call. The rest use the schema's function body."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._node import Node
from tremula.onnx._table import row


@row("Attention")
def attention(
    node: Node, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *cache: Any
) -> Any:
    windowed = max(node.get("left_window_size", -1), node.get("right_window_size", -1)) >= 0
    special = windowed or node.get("softcap") or node.get("softmax_precision") or node.outputs > 1
    if special or any(item is not None for item in cache):
        return NotImplemented
    if mask is not None:
        usable = mask.dtype in (query.dtype, torch.bool)
        if node["is_causal"] or mask.dim() < 2 or mask.shape[-1] != key.shape[-2] or not usable:
            return NotImplemented
    packed = query.dim() == 3
    if packed:
        query = query.unflatten(2, (node["q_num_heads"], -1)).transpose(1, 2)
        key = key.unflatten(2, (node["kv_num_heads"], -1)).transpose(1, 2)
        value = value.unflatten(2, (node["kv_num_heads"], -1)).transpose(1, 2)
    result = F.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        is_causal=bool(node["is_causal"]),
        scale=node.get("scale"),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return result.transpose(1, 2).flatten(2) if packed else result
