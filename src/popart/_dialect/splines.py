"""The two halves of a B-spline convolution."""

from torch import Tensor

from popart._dialect.table import row
from tremula.onnx import Node
from tremula.ops.splines import spline_basis, spline_weighting


@row("SplineBasis")
def basis(node: Node, points: Tensor, sizes: Tensor, is_open: Tensor) -> tuple[Tensor, Tensor]:
    values, numbers = spline_basis(points, node.guarded(sizes.long(), 1), is_open, node["degree"])
    return values, numbers.int()


@row("SplineWeighting")
def weighting(node: Node, x: Tensor, weights: Tensor, values: Tensor, numbers: Tensor) -> Tensor:
    return spline_weighting(x, weights, values, node.guarded(numbers.long(), 0))
