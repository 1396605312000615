"""The two halves of a B-spline convolution (Fey et al., "SplineCNN", 2018)."""

import torch
from torch import Tensor

from popart._dialect.table import row
from tremula.onnx import Node
from tremula.onnx.internal import as_type, widened

# By degree: each piece of the uniform B-spline, as coefficients from the highest power down.
_PIECES = {
    1: [[-1, 1], [1, 0]],
    2: [[1 / 2, -1, 1 / 2], [-1, 1, 1 / 2], [1 / 2, 0, 0]],
    3: [
        [-1 / 6, 1 / 2, -1 / 2, 1 / 6],
        [1 / 2, -1, 0, 2 / 3],
        [-1 / 2, 1 / 2, 1 / 2, 1 / 6],
        [1 / 6, 0, 0, 0],
    ],
}


@row("SplineBasis")
def basis(node: Node, points: Tensor, sizes: Tensor, is_open: Tensor) -> tuple[Tensor, Tensor]:
    """For each point, the values and the numbers of the basis functions that are not zero."""
    pieces, degree = node.choice("degree", _PIECES), node["degree"]
    if points.dim() != 2 or not sizes.shape == is_open.shape == points.shape[1:]:
        raise ValueError("it takes [edges, dimensions], and two vectors of [dimensions]")
    sizes = node.guarded(sizes.long(), 1)
    scaled = widened(points) * (sizes - degree * is_open.long())
    cells = scaled.detach().floor()
    fractions, factors = (scaled - cells)[..., None], scaled.new_zeros(())
    for coefficients in torch.tensor(pieces, dtype=scaled.dtype).unbind(1):
        factors = factors * fractions + coefficients
    knots = (cells.long()[..., None] + torch.arange(degree + 1)) % sizes[:, None]
    values, numbers = factors[:, -1], knots[:, -1]
    for axis in reversed(range(points.shape[1] - 1)):
        values = (values[..., None] * factors[:, axis, None]).flatten(1)
        numbers = (numbers[..., None] * sizes[axis] + knots[:, axis, None]).flatten(1)
    return as_type(values, points.dtype), numbers.int()


@row("SplineWeighting")
def weighting(node: Node, x: Tensor, weights: Tensor, values: Tensor, numbers: Tensor) -> Tensor:
    chosen = weights.index_select(0, node.guarded(numbers.long(), 0).reshape(-1))
    operands = map(widened, (x, chosen.unflatten(0, numbers.shape), values))
    return as_type(torch.einsum("ei,esio,es->eo", *operands), x.dtype)
