"""The element-wise operators of ``ai.graphcore``."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from popart._dialect.names import TUTORIAL
from popart._dialect.table import row
from tremula.onnx import Node
from tremula.onnx.internal import as_type, restored, signed


def round_away(x: Tensor) -> Tensor:
    """Halves go away from zero."""
    if not x.is_floating_point():
        return x
    whole = x.trunc()
    return whole + torch.where((x - whole).abs() >= 0.5, x.sign(), 0)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "BitwiseNot": torch.bitwise_not,
    "Detach": torch.detach,
    "Expm1": torch.expm1,
    "Gelu": lambda x: F.gelu(x, approximate="tanh"),
    "GeluErf": F.gelu,
    "Log1p": torch.log1p,
    "NearbyInt": torch.round,
    "Nop": lambda x: x,
    "Round": round_away,
    "Swish": F.silu,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Atan2": torch.atan2,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXnor": lambda left, right: ~(left ^ right),
    "BitwiseXor": torch.bitwise_xor,
}


@row(*_UNARY)
def unary(node: Node, x: Tensor) -> Tensor:
    return restored(_UNARY[node.op_type](signed(x)), x)


@row(*_BINARY)
def binary(node: Node, left: Tensor, right: Tensor) -> Tensor:
    return restored(_BINARY[node.op_type](signed(left), signed(right)), left)


@row("Fmod", "Remainder")
def modulo(node: Node, left: Tensor, right: Tensor) -> Tensor:
    function = torch.fmod if node.op_type == "Fmod" else torch.remainder
    return restored(function(signed(left), node.guarded(signed(right), 1)), left)


@row("TensorRemap")
def remap(node: Node, x: Tensor, like: Tensor | None = None) -> Tensor:
    """It changes only the layout over an IPU's tiles."""
    return x


@row("Scale")
def scale(node: Node, x: Tensor) -> Tensor:
    return as_type(signed(x) * node.get("scale", 1.0), x.dtype)


@row("ScaledAdd")
def scaled_add(
    node: Node,
    left: Tensor,
    right: Tensor,
    left_scale: Tensor | None = None,
    right_scale: Tensor | None = None,
) -> Tensor:
    first = left * (node.get("scale0", 1.0) if left_scale is None else left_scale)
    second = right * (node.get("scale1", 1.0) if right_scale is None else right_scale)
    return as_type(first + second, left.dtype)


@row("IncrementMod")
def increment_modulo(node: Node, x: Tensor) -> Tensor:
    number = float if x.is_floating_point() else int
    if not number(node["modulus"]):
        raise ValueError("the modulus must not be zero")
    wrapped = restored(signed(x) + number(node["increment"]), x)
    return restored(torch.fmod(signed(wrapped), number(node["modulus"])), x)


@row("Bucketize")
def bucketize(node: Node, x: Tensor, boundaries: Tensor) -> Tensor:
    right = bool(node.get("right"))
    return torch.bucketize(x.detach().contiguous(), boundaries, out_int32=True, right=right)


@row("NormalizeImage")
def normalize_image(node: Node, image: Tensor, offsets: Tensor, scales: Tensor) -> Tensor:
    """Three channels come in, and four go out."""
    if image.dim() < 2 or image.shape[-1] != 3:
        raise ValueError("it requires the inner dimension to be 3")
    dtype = torch.float16 if image.dtype == torch.uint8 else image.dtype
    result = (image.to(dtype) * node.get("scale", 1.0) - offsets) * scales
    return F.pad(as_type(result, dtype), (0, 1))


@row("LeakyRelu", domain=TUTORIAL)
def leaky_relu(node: Node, x: Tensor) -> Tensor:
    return F.leaky_relu(x, node.get("alpha", 0.01))
