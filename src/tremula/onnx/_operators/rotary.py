"""Rotary position embeddings, in ONNX's form and in ONNX Runtime's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._node import Node
from tremula.onnx._table import Only, microsoft_row, row


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns as many pairs of the last axis as there are angles, and leaves the rest."""
    width = 2 * cos.shape[-1]
    turned = x[..., :width]
    if interleaved:
        first, second = turned.unflatten(-1, (-1, 2)).unbind(-1)
    else:
        first, second = turned.chunk(2, -1)
    halves = [first * cos - second * sin, second * cos + first * sin]
    turned = torch.stack(halves, -1).flatten(-2) if interleaved else torch.cat(halves, -1)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def angles_at(node: Node, positions: Tensor, *tables: Tensor) -> list[Tensor]:
    return [F.embedding(node.guarded(positions.long(), 0), table) for table in tables]


@row("RotaryEmbedding")
def rotary(
    node: Node, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
) -> Tensor:
    if positions is not None:
        cos, sin = angles_at(node, positions, cos, sin)
    if width := node.get("rotary_embedding_dim"):
        cos, sin = cos[..., : width // 2], sin[..., : width // 2]
    interleaved = bool(node.get("interleaved"))
    if x.dim() == 4:
        return rotate(x, cos[:, None], sin[:, None], interleaved)
    heads = x.unflatten(2, (node.get("num_heads") or x.shape[2] // (2 * cos.shape[-1]), -1))
    return rotate(heads, cos[:, :, None], sin[:, :, None], interleaved).flatten(2)


@microsoft_row(
    "RotaryEmbedding",
    attributes={
        "interleaved": 0,
        "is_packed_batching": Only(0),
        "num_heads": 0,
        "rotary_embedding_dim": 0,
        "scale": Only(1.0),
    },
)
def rotary_at(node: Node, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if positions.dim() < 2:  # Where the sequence starts.
        positions = positions.reshape(()) + torch.arange(x.shape[-2])[None]
    return rotary(node, x, cos, sin, positions)
