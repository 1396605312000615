"""The operators of PyTorch Geometric's compiled extensions, whose own kernels read values."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tremula._torch.modules import divert_while_tracing
from tremula.capture.scope import known_value
from tremula.errors import CaptureError, user_source
from tremula.ops.splines import spline_basis, spline_weighting


def _operands(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> tuple[Tensor, list[int]]:
    """An index for each element of ``src``, and the shape of the result."""
    shape, dim = list(src.shape), dim % src.dim()
    if out is not None:
        shape[dim] = out.shape[dim]
    elif dim_size is not None:
        shape[dim] = dim_size
    elif (largest := known_value(index.max())) is not None:
        shape[dim] = largest + 1
    else:
        raise CaptureError(
            "The size of this scatter's result depends on tensor values, but a compiled model has "
            "static shapes. Pass dim_size.",
            user_source(),
        )
    axes = (*[1] * dim, *index.shape) if index.dim() == 1 else index.shape
    return index.long().reshape(*axes, *[1] * (src.dim() - len(axes))).expand(src.shape), shape


def _extreme(
    reduce: str, _: Any, src: Tensor, index: Tensor, dim: int, out: Any, dim_size: int | None
) -> tuple[Tensor, Tensor]:
    """Each group's first extreme, which alone gets a gradient, and its position."""
    (index, shape), count = _operands(src, index, dim, out, dim_size), src.shape[dim]
    start = src.new_zeros(shape) if out is None else out.detach()
    best = start.scatter_reduce(dim, index, src.detach(), reduce, include_self=out is not None)
    wins = src == best.gather(dim, index)
    if out is not None:
        wins &= src != start.gather(dim, index)
    positions = torch.where(wins, torch.ones_like(index).cumsum(dim) - 1, count)
    first = index.new_full(shape, count).scatter_reduce(dim, index, positions, "amin")
    result = torch.where(first < count, src.gather(dim, first.clamp(max=count - 1)), start)
    return result if out is None else out.copy_(result), first


def _product(
    _: Any, src: Tensor, index: Tensor, dim: int, out: Any, dim_size: int | None
) -> Tensor:
    index, shape = _operands(src, index, dim, out, dim_size)
    return (src.new_ones(shape) if out is None else out).scatter_reduce_(dim, index, src, "prod")


def _voxels(
    _: Any, points: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """The number of each point's cell in a grid. The first axis varies fastest."""
    points = points.reshape(len(points), -1)
    start = points.amin(0) if start is None else start
    end = points.amax(0) if end is None else end
    counts = ((end - start) / size).long() + 1
    strides = torch.cat([counts.new_ones(1), counts[:-1]]).cumprod(0)
    return (((points - start) / size).long() * strides).sum(1)


HANDLERS: dict[str | None, Callable[..., Any]] = {
    "torch_scatter::scatter_max": functools.partial(_extreme, "amax"),
    "torch_scatter::scatter_min": functools.partial(_extreme, "amin"),
    "torch_scatter::scatter_mul": _product,
    "torch_cluster::grid": _voxels,
    "pyg::grid_cluster": _voxels,
    "pyg::spline_basis": lambda _, *args: spline_basis(*args),
    "pyg::spline_weighting": lambda _, *args: spline_weighting(*args),
}
"""By name, because the operators exist only once the package has been imported."""
SEARCHES = ("knn", "knn_graph", "knn_interpolate", "radius", "radius_graph")
"""The functions that ``poptorch_geometric`` replaces with its own during a capture."""


def divert_scripted() -> None:
    """These are called from TorchScript, which passes function modes by."""
    divert_while_tracing("torch_spline_conv::spline_basis", spline_basis)
    divert_while_tracing("torch_spline_conv::spline_weighting", spline_weighting)
