"""What a session tells the dialect."""

from collections.abc import Callable
from dataclasses import dataclass

from tremula.onnx import Node
from tremula.program import Block


@dataclass(frozen=True)
class DialectOptions:
    place: Callable[[Node], Block | None] = lambda node: None
    """Where each node runs."""
    checkpoints: bool = False
    """Everything between ``checkpointOutput`` nodes is recomputed: for automatic recomputation."""
    replicas: int = 1
    """Over all processes."""
    strided_channel_grouping: bool = False
    """``groupNormStridedChannelGrouping``."""
