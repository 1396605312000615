"""Operators that sample an image at positions given by data."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value
from tremula.onnx._operators.common import along, as_type, in_float
from tremula.onnx._operators.windows import per_axis, windows
from tremula.onnx._table import macro, row

_MODES = {
    "linear": "bilinear",
    "bilinear": "bilinear",
    "nearest": "nearest",
    "cubic": "bicubic",
    "bicubic": "bicubic",
}


@row("GridSample")
def grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    settings = node.choice("mode", _MODES), node["padding_mode"], bool(node["align_corners"])
    return in_float(lambda data: F.grid_sample(data, as_type(grid, data.dtype), *settings), x)


@row("DeformConv")
def deformable_convolution(
    node: Node,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    if x.dim() != 4:
        raise ValueError("only two spatial dimensions are supported")
    geometry = windows(node, x.shape[2:], weight.shape[2:])
    images = len(x) * node["offset_group"]
    offsets = offsets.reshape(images, *geometry.kernel, 2, *geometry.counts)
    coordinates = []
    for axis in (1, 0):
        taps = along(torch.arange(geometry.kernel[axis]) * geometry.dilations[axis], axis, 4)
        starts = along(torch.arange(geometry.counts[axis]) * geometry.strides[axis], axis, 2)
        pixels = offsets[:, :, :, axis] + (taps + starts - geometry.begins[axis])
        coordinates.append((2 * pixels + 1) / x.shape[axis + 2] - 1)
    grid = torch.stack(coordinates, -1).reshape(images, math.prod(geometry.kernel), -1, 2)
    samples = F.grid_sample(x.reshape(images, -1, *x.shape[2:]), grid, align_corners=False)
    if mask is not None:
        samples = samples * mask.reshape(images, 1, *grid.shape[1:3])
    columns = samples.reshape(len(x), node["group"], -1, grid.shape[2])
    filters = weight.reshape(node["group"], len(weight) // node["group"], -1)
    result = (filters @ columns).reshape(len(x), len(weight), *geometry.counts)
    return result if bias is None else result + along(bias, 1, 4)


def _region_taps(
    starts: Tensor, lengths: Tensor, bins: int, samples: int, size: int
) -> tuple[Tensor, Tensor]:
    """Along one axis, each sample's two pixels and their weights, as ``[region, bin, tap]``."""
    fractions = (torch.arange(bins * samples) + 0.5).reshape(bins, samples) / (bins * samples)
    positions = starts[:, None, None] + lengths[:, None, None] * fractions
    inside = (positions >= -1) & (positions <= size)
    positions = torch.where(inside, positions, 0).clamp(0, size - 1)
    below, part = positions.long(), positions.frac()
    pixels = torch.cat([below, (below + 1).clamp(max=size - 1)], 2)
    return pixels, torch.cat([(1 - part) * inside, part], 2)


def _region_boxes(node: Node, regions: Tensor) -> tuple[Tensor, Tensor]:
    """The starts and lengths in pixels, each ``[region, (y, x)]``."""
    corners = regions.detach() * node["spatial_scale"]
    starts, lengths = corners[:, :2].flip(1), (corners[:, 2:] - corners[:, :2]).flip(1)
    if node.get("coordinate_transformation_mode") == "half_pixel":
        return starts - 0.5, lengths
    return starts, lengths.clamp(min=1)


@macro("RoiAlign")
def roi_align(lowering: Lowering, node: Node, x: Value, regions: Value, batches: Value) -> Value:
    bins = [node["output_height"], node["output_width"]]
    largest = node.choice("mode", {"avg": False, "max": True})
    counts = [[node["sampling_ratio"]] * 2] * regions.shape[0]
    if node["sampling_ratio"] <= 0:
        lowering.static(node, regions, "number of samples (as sampling_ratio is 0)")
        lengths = _region_boxes(node, regions.tensor)[1]
        counts = (lengths / torch.tensor(bins)).ceil().clamp(min=1).long().tolist()

    groups: dict[tuple[int, ...], list[int]] = {}  # Regions with as many samples pool together.
    for index, samples in enumerate(counts):
        groups.setdefault(tuple(samples), []).append(index)
    order = np.argsort([index for members in groups.values() for index in members])

    def pool(node: Node, x: Tensor, regions: Tensor, batches: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        table = x.movedim(1, 3).reshape(-1, channels).contiguous()
        results = [x.new_zeros(0, *bins, channels)]
        for samples, members in groups.items():
            chosen = torch.tensor(members)
            starts, lengths = _region_boxes(node, regions.index_select(0, chosen))
            (rows, above), (columns, beside) = (
                _region_taps(starts[:, axis], lengths[:, axis], bins[axis], samples[axis], size)
                for axis, size in enumerate((height, width))
            )
            images = node.guarded(batches.long(), 0).index_select(0, chosen)[:, None, None]
            pixels = ((images * height + rows) * width)[..., None, None] + columns[:, None, None]
            weights = (above[..., None, None] * beside[:, None, None]).to(x.dtype)
            if largest:  # ONNX takes the largest of the weighted corners, not of their sums.
                results.append((F.embedding(pixels, table) * weights[..., None]).amax((2, 4)))
                continue
            bags, shares = (
                item.transpose(2, 3).flatten(3).flatten(0, 2) for item in (pixels, weights)
            )
            sums = F.embedding_bag(bags, table, mode="sum", per_sample_weights=shares)
            results.append(sums.unflatten(0, (-1, *bins)) / math.prod(samples))
        pooled = torch.cat(results)
        return (pooled[torch.tensor(order)] if len(groups) > 1 else pooled).movedim(3, 1)

    return lowering.emit(pool, node, x, regions, batches)


@row("MaxRoiPool")
def max_roi_pool(node: Node, x: Tensor, regions: Tensor) -> Tensor:
    scaled = regions.detach()[:, 1:] * node["spatial_scale"]
    corners = (scaled.abs() + 0.5).floor().copysign(scaled)
    result = x.index_select(0, node.guarded(regions[:, 0].long(), 0))
    for axis, bins in enumerate(per_axis(node, "pooled_shape", 2, 1)):
        start, end = corners[:, 1 - axis, None], corners[:, 3 - axis, None]
        edges = torch.arange(bins + 1) * ((end - start + 1).clamp(min=1) / bins)
        pixels = torch.arange(x.shape[axis + 2]) - start[..., None]
        inside = (pixels >= edges[:, :-1, None].floor()) & (pixels < edges[:, 1:, None].ceil())
        # Pool the first spatial axis and put it last. Twice over, that restores the order.
        lines = result.transpose(2, 3)[:, :, :, None]
        result = torch.where(inside[:, None, None], lines, -torch.inf).amax(-1)
    return torch.where(result == -torch.inf, 0, result)
