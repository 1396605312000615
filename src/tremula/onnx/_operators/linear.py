"""Matrix products."""

import torch
from torch import Tensor

from tremula.onnx._node import Node
from tremula.onnx._operators.common import as_type, restored, signed, widened
from tremula.onnx._table import row


@row("MatMul")
def matmul(node: Node, left: Tensor, right: Tensor) -> Tensor:
    return restored(torch.matmul(signed(left), signed(right)), left)


@row("Gemm")
def gemm(node: Node, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if left.dim() != 2 or right.dim() != 2:
        raise ValueError("both operands must be matrices")
    left = left.t() if node["transA"] else left
    right = right.t() if node["transB"] else right
    alpha, beta = node["alpha"], node["beta"]
    if bias is not None and left.is_floating_point():
        return torch.addmm(bias, left, right, alpha=alpha, beta=beta)
    result = torch.mm(signed(left), signed(right))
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
