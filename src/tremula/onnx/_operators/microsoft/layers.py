"""Normalisations, activations and products that ONNX Runtime has joined with their neighbours."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.kernels import decoding
from tremula.onnx._node import Node
from tremula.onnx._operators.common import as_type, axis_of, widened
from tremula.onnx._operators.convolution import convolution
from tremula.onnx._operators.linear import gemm
from tremula.onnx._operators.windows import WINDOW
from tremula.onnx._table import microsoft_row, row

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Clip": torch.clamp,
    "Elu": F.elu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "LeakyRelu": F.leaky_relu,
    "Relu": F.relu,
    "Sigmoid": torch.sigmoid,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Tanh": torch.tanh,
}


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _inverse_size(node: Node, x: Tensor, axes: list[int]) -> Tensor:
    return (widened(x).square().mean(axes, keepdim=True) + node["epsilon"]).rsqrt()


@row("SimplifiedLayerNormalization", attributes={"axis": -1, "epsilon": 1e-5, "stash_type": 1})
def rms_norm(node: Node, x: Tensor, scale: Tensor) -> Any:
    axis = axis_of(node["axis"], x.dim())
    result = as_type(F.rms_norm(x, x.shape[axis:], eps=node["epsilon"]), scale.dtype) * scale
    return result if node.outputs < 2 else (result, _inverse_size(node, x, [*range(axis, x.dim())]))


def _statistics(node: Node, total: Tensor, centred: bool) -> tuple[Tensor, Tensor]:
    """The second and third outputs, which must be there for the fourth to be."""
    if not any(node.proto.output[1:3]):
        return total, total
    mean = widened(total).mean(-1, keepdim=True) * centred
    return mean, _inverse_size(node, total - mean, [-1])


@microsoft_row("SkipLayerNormalization", attributes={"epsilon": 1e-12})
def skip_layer_norm(
    node: Node,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    total = _plus(x, bias) + skip
    result = F.layer_norm(total, scale.shape, scale, shift, node["epsilon"])
    return result, *_statistics(node, total, centred=True), total


@microsoft_row("SkipSimplifiedLayerNormalization", attributes={"epsilon": 1e-12})
def skip_rms_norm(
    node: Node, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    x = _plus(x, bias)
    fits = x.shape == skip.shape and x.dim() > 0 and x.shape[-1:] == scale.shape
    if fits and decoding.can_take(x, skip, scale):
        result, total = decoding.skip_rms_norm(x, skip, scale, node["epsilon"])
    else:
        total = x + skip
        result = F.rms_norm(total, scale.shape, scale, node["epsilon"])
    return result, *_statistics(node, total, centred=False), total


@microsoft_row("EmbedLayerNormalization", attributes={"epsilon": 1e-12, "mask_index_type": 1})
def embed_layer_norm(
    node: Node,
    words: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Any,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, ...]:
    def look_up(indices: Tensor, table: Tensor) -> Tensor:
        return F.embedding(node.guarded(indices.long(), 0), table)

    positions = torch.arange(words.shape[1]) if positions is None else positions
    total = look_up(words, word_table) + look_up(positions, position_table)
    if segments is not None:
        total = total + look_up(segments, segment_table)
    return *normalised_embedding(node, total, scale, shift, mask), total


def normalised_embedding(
    node: Node, total: Tensor, scale: Tensor, shift: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    lengths = total.new_zeros(len(total)) if mask is None else (mask == 1).sum(1)
    return F.layer_norm(total, scale.shape, scale, shift, node["epsilon"]), lengths.int()


@microsoft_row(
    "GroupNorm", attributes={"activation": 0, "channels_last": 1, "epsilon": 1e-5, "groups": None}
)
def group_norm(node: Node, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    axis = -1 if node["channels_last"] else 1
    scale, shift = as_type(scale, x.dtype), as_type(shift, x.dtype)
    result = torch.group_norm(x.movedim(axis, 1), node["groups"], scale, shift, node["epsilon"])
    return (F.silu(result) if node["activation"] else result).movedim(1, axis)


@microsoft_row("Gelu", "BiasGelu", "FastGelu")
def gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(_plus(x, bias), approximate="tanh" if node.op_type == "FastGelu" else "none")


@microsoft_row("QuickGelu", attributes={"alpha": 1.702})
def quick_gelu(node: Node, x: Tensor) -> Tensor:
    return F.silu(x) if node["alpha"] == 1 else x * torch.sigmoid(node["alpha"] * x)


@microsoft_row("BiasSplitGelu")
def split_gelu(node: Node, x: Tensor, bias: Tensor) -> Tensor:
    values, gates = (x + bias).chunk(2, -1)
    return values * F.gelu(gates)


@microsoft_row("BiasAdd")
def bias_add(node: Node, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@microsoft_row(
    "FusedMatMul",
    attributes={
        "alpha": 1.0,
        **dict.fromkeys(("transA", "transB", "transBatchA", "transBatchB"), 0),
    },
)
def fused_matmul(node: Node, left: Tensor, right: Tensor) -> Tensor:
    def arranged(x: Tensor, side: str) -> Tensor:
        x = x.movedim(0, -2) if node[f"transBatch{side}"] else x
        return x.mT if node[f"trans{side}"] and x.dim() > 1 else x

    result = arranged(left, "A") @ arranged(right, "B")
    return result if node["alpha"] == 1 else result * node["alpha"]


def _activated(node: Node, x: Tensor, settings: list[float]) -> Tensor:
    return node.choice("activation", _ACTIVATIONS)(x, *settings) if node.get("activation") else x


@microsoft_row(
    "FusedGemm",
    attributes={
        **{"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0},
        **dict.fromkeys(("activation", "activation_alpha", "activation_beta")),
    },
)
def fused_gemm(node: Node, *operands: Tensor) -> Tensor:
    names = (name for name in ("activation_alpha", "activation_beta") if name in node.attributes)
    return _activated(node, gemm(node, *operands), [node[name] for name in names])


@microsoft_row(
    "FusedConv", attributes={**WINDOW, "group": 1, "activation": None, "activation_params": []}
)
def fused_convolution(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, skip: Tensor | None = None
) -> Tensor:
    result = _plus(convolution(node, x, weight, bias), skip)
    return _activated(node, result, node["activation_params"])
