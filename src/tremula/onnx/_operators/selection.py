"""Operators whose output size depends on values, which must therefore be constants."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tremula.onnx._node import Node
from tremula.onnx._operators.common import axis_of, signed
from tremula.onnx._table import row
from tremula.onnx._types import from_numpy, to_numpy


@row("Compress", static=("condition",))
def compress(node: Node, x: Tensor, condition: Any) -> Tensor:
    positions = torch.tensor(np.flatnonzero(condition))
    if node.get("axis") is None:
        return x.reshape(-1).index_select(0, positions)
    return x.index_select(node["axis"], positions)


@row("NonZero", concrete=True)
def non_zero(node: Node, x: Tensor) -> Tensor:
    return signed(x).nonzero().T


@row("Unique", concrete=True)
def unique(node: Node, x: Tensor) -> list[Tensor]:
    axis = None if node.get("axis") is None else axis_of(node["axis"], x.dim())
    values, first, inverse, counts = np.unique(to_numpy(x), True, True, True, axis=axis)
    order = np.arange(len(first)) if node["sorted"] else np.argsort(first)
    positions = first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
    return [from_numpy(values.take(order, axis or 0)), *map(torch.tensor, positions)]


@row("NonMaxSuppression", concrete=True)
def non_max_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap_limit: Tensor | None = None,
    score_limit: Tensor | None = None,
) -> Tensor:
    boxes, scores = boxes.detach(), scores.detach()
    first, second = boxes[..., :2], boxes[..., 2:]
    if node["center_point_box"]:
        first, second = first - second / 2, first + second / 2
    lows, highs = torch.minimum(first, second), torch.maximum(first, second)
    selected = []
    for batch, label in np.ndindex(*scores.shape[:2]):
        low, high, score = lows[batch], highs[batch], scores[batch, label]
        areas = (high - low).prod(-1)
        rest = score.argsort(descending=True, stable=True)
        if score_limit is not None:
            rest = rest[score[rest] > score_limit]
        for _ in range(0 if most is None else int(most)):
            if not len(rest):
                break
            best, rest = int(rest[0]), rest[1:]
            selected.append([batch, label, best])
            sides = torch.minimum(high[best], high[rest]) - torch.maximum(low[best], low[rest])
            shared = sides.clamp(min=0).prod(-1)
            overlap = shared / (areas[best] + areas[rest] - shared)
            rest = rest[~(overlap > (0 if overlap_limit is None else overlap_limit))]
    return torch.tensor(selected, dtype=torch.int64).reshape(-1, 3)
