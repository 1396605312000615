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


@contextlib.contextmanager
def annotated(options: DialectOptions, training: bool, node: Node) -> Iterator[None]:
    set_block(options.place(node))
    kind = node.annotations.get(names.RECOMPUTE) if training else None
    with recompute(kind == RecomputeType.Recompute):
        yield
    if options.checkpoints and kind == RecomputeType.Checkpoint:
        checkpoint(torch.empty(0))  # It marks a point in the graph, whatever the tensor.
