"""Cross-entropy that overwrites the logits by their slopes."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit
def _to_slopes(logits, labels, losses, ignored, classes, width, BLOCK: tl.constexpr):
    """One row, which the second pass finds in the cache. Columns past ``classes`` become zero."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    label = tl.load(labels + row)
    live = label != ignored
    # The mask on `width` keeps loads in whole vectors, which one on `classes` would not.
    top, total, chosen = -3.0e38, 0.0, 0.0
    for start in range(0, tl.where(live, width, 0), BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < width).to(tl.float32)
        x = tl.where(columns < classes, x, float("-inf"))
        higher = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
        chosen += tl.sum(tl.where(columns == label, x, 0.0))
        top = higher
    total = tl.where(live, total, 1.0)
    tl.store(losses + row, tl.where(live, tl.log(total) - (chosen - top), 0.0))
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, live & (columns < width)).to(tl.float32)
        x = tl.where(live & (columns < classes), x, float("-inf"))
        slopes = tl.exp(x - top) * (1 / total) - tl.where(live & (columns == label), 1.0, 0.0)
        tl.store(logits + columns, slopes, columns < width)


def to_slopes(logits: Tensor, labels: Tensor, losses: Tensor, ignored: int, classes: int) -> None:
    rows, width = logits.shape
    operands = (logits, labels, losses, ignored, classes, width)
    _to_slopes[(rows,)](*operands, BLOCK=_BLOCK, num_warps=8)
