"""Turns a node's annotations into the engine's blocks and recomputation."""

import contextlib
from collections.abc import Iterator

import torch

from popart._dialect import names
from popart._dialect.options import DialectOptions
from popart._enums import RecomputeType
from tremula.capture import recompute, set_block
from tremula.onnx import Node
from tremula.ops import checkpoint
from tremula.program import Block


def block_of(options: DialectOptions, node: Node) -> Block | None:
    if options.place:
        return options.place(node)
    if not (options.virtual_graphs or options.pipeline_stages or options.execution_phases):
        return None
    notes = node.annotations
    ipu = notes.get(names.VIRTUAL_GRAPH, 0) if options.virtual_graphs else 0
    stage = notes.get(names.PIPELINE_STAGE, ipu) if options.pipeline_stages else ipu
    phase = notes.get(names.EXECUTION_PHASE, 0) if options.execution_phases else None
    return Block(stage, ipu, phase)


@contextlib.contextmanager
def annotated(options: DialectOptions, training: bool, node: Node) -> Iterator[None]:
    set_block(block_of(options, node))
    kind = node.annotations.get(names.RECOMPUTE) if training else None
    with recompute(options.manual_recomputation and kind == RecomputeType.Recompute):
        yield
    if options.checkpoints and kind == RecomputeType.Checkpoint:
        checkpoint(torch.empty(0))  # It marks a point in the graph, whatever the tensor.
