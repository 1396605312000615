"""The two halves of a B-spline convolution (Fey et al., "SplineCNN", 2018)."""

import torch
from torch import Tensor

PIECES = {
    1: [[-1, 1], [1, 0]],
    2: [[1 / 2, -1, 1 / 2], [-1, 1, 1 / 2], [1 / 2, 0, 0]],
    3: [
        [-1 / 6, 1 / 2, -1 / 2, 1 / 6],
        [1 / 2, -1, 0, 2 / 3],
        [-1 / 2, 1 / 2, 1 / 2, 1 / 6],
        [1 / 6, 0, 0, 0],
    ],
}
"""By degree: each piece of the uniform B-spline, as coefficients from the highest power down."""


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def spline_basis(
    points: Tensor, sizes: Tensor, is_open: Tensor, degree: int = 1
) -> tuple[Tensor, Tensor]:
    """For each point, the values and the numbers of the basis functions that are not zero."""
    if degree not in PIECES:
        raise ValueError(f"degree must be one of {list(PIECES)}, not {degree!r}")
    if points.dim() != 2 or not sizes.shape == is_open.shape == points.shape[1:]:
        raise ValueError("a spline basis takes [edges, dimensions], and two of [dimensions]")
    sizes = sizes.long()
    scaled = _widened(points) * (sizes - degree * is_open.long())
    cells = scaled.detach().floor()
    fractions, factors = (scaled - cells)[..., None], scaled.new_zeros(())
    for coefficients in torch.tensor(PIECES[degree], dtype=scaled.dtype).unbind(1):
        factors = factors * fractions + coefficients
    knots = (cells.long()[..., None] + torch.arange(degree + 1)) % sizes[:, None]
    values, numbers = factors[:, -1], knots[:, -1]
    for axis in reversed(range(points.shape[1] - 1)):
        values = (values[..., None] * factors[:, axis, None]).flatten(1)
        numbers = (numbers[..., None] * sizes[axis] + knots[:, axis, None]).flatten(1)
    return values.to(points.dtype), numbers


def spline_weighting(x: Tensor, weights: Tensor, values: Tensor, numbers: Tensor) -> Tensor:
    """Each row of ``x`` times its own mixture of the matrices in ``weights``."""
    chosen = weights.index_select(0, numbers.long().reshape(-1))
    operands = map(_widened, (x, chosen.unflatten(0, numbers.shape), values))
    return torch.einsum("ei,esio,es->eo", *operands).to(x.dtype)
