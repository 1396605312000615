"""Matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.kernels import decoding
from tremula.onnx._node import Node
from tremula.onnx._operators.common import as_type, restored, signed, widened
from tremula.onnx._table import row


@row("MatMul")
def matmul(node: Node, left: Tensor, right: Tensor) -> Tensor:
    if decoding.is_row_product(left, right):
        return decoding.row_product(left, right)
    return restored(torch.matmul(signed(left), signed(right)), left)


@row("Gemm")
def gemm(node: Node, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if right.dim() != 2 or (left.dim() != 2 and node.version < 29):
        raise ValueError("both operands must be matrices")
    left = left.mT if node["transA"] and left.dim() > 1 else left
    right = right.t() if node["transB"] else right
    alpha, beta = node["alpha"], node["beta"]
    bias = bias if beta else None
    if bias is not None and left.is_floating_point():
        if left.dim() == 2:
            return torch.addmm(bias, left, right, alpha=alpha, beta=beta)
        if alpha == beta == 1 and bias.shape == right.shape[1:]:
            return F.linear(left, right.t(), bias)
    result = torch.matmul(signed(left), signed(right))
    if alpha != 1:
        result = result * alpha
    if bias is not None:
        result = result + (signed(bias) if beta == 1 else signed(bias) * beta)
    return as_type(result, left.dtype)


@row("Einsum")
def einsum(node: Node, *operands: Tensor) -> Tensor:
    result = torch.einsum(node["equation"].replace(" ", ""), *map(signed, operands))
    return as_type(result, operands[0].dtype)


@row("Det")
def determinant(node: Node, x: Tensor) -> Tensor:
    return as_type(torch.linalg.det(widened(x)), x.dtype)
