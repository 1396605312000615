"""Bounds that turn a runaway model into a quick error. docs/onnx.md states them."""

import math
from collections.abc import Sequence

MAX_NESTING = 24
"""Subgraphs and function calls inside one another."""
MAX_TRIPS = 10_000
"""Iterations of one Loop or Scan."""
MAX_NODES = 500_000
"""Nodes, once loops are unrolled and functions are inlined."""
MAX_ELEMENTS = 2**32
"""Elements of a tensor whose size comes from numbers in the model."""


def check_size(shape: Sequence[int]) -> None:
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {list(shape)} has a negative size")
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"the shape {list(shape)} has over {MAX_ELEMENTS:,} elements, the limit")
