"""What a session tells the dialect."""

from collections.abc import Callable
from dataclasses import dataclass

from tremula.onnx import Node
from tremula.program import Block


@dataclass(frozen=True)
class DialectOptions:
    virtual_graphs: bool = False
    """``virtualGraph`` annotations give each node its IPU."""
    pipeline_stages: bool = False
    """``pipelineStage`` annotations give each node its stage. Without one, the IPU does."""
    execution_phases: bool = False
    """``executionPhase`` annotations give each node its phase."""
    place: Callable[[Node], Block | None] | None = None
    """Places each node in place of the annotations, as automatic virtual graphs do."""
    manual_recomputation: bool = True
    """``recomputeOutput`` annotations count."""
    checkpoints: bool = False
    """Everything between ``checkpointOutput`` nodes is recomputed: for automatic recomputation."""
    replicas: int = 1
    """Over all processes."""
    strided_channel_grouping: bool = False
    """``groupNormStridedChannelGrouping``."""
