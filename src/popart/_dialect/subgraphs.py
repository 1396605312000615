"""The operators of ``ai.graphcore`` that run a subgraph."""

import functools
from typing import Any

import torch
from torch import Tensor

from popart._dialect.slicing import copy_runs
from popart._dialect.table import macro
from tremula.onnx import Lowering, Node, Value
from tremula.onnx.internal import check_size


@macro("Call")
def call(lowering: Lowering, node: Node, *inputs: Value) -> tuple[Any, ...]:
    return tuple(lowering.graph(node, node["callee"], inputs))


def _unpacked(node: Node, data: Tensor, starts: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """``[sequence, longest, ...]``, padded with zeros."""
    count = len(lengths)
    padded = data.new_zeros(count * longest, *data.shape[1:])
    lengths = node.guarded(lengths.long(), 0).clamp(max=longest)
    rows = copy_runs(data, padded, lengths, starts, torch.arange(count) * longest)
    return rows.unflatten(0, (count, longest))


def _packed(node: Node, starts: Tensor, lengths: Tensor, *parts: Tensor) -> Tensor:
    padded = torch.cat(parts)
    count, longest = padded.shape[:2]
    result = padded.new_zeros(node["resultSize"], *padded.shape[2:])
    lengths = node.guarded(lengths.long(), 0).clamp(max=longest)
    return copy_runs(padded.flatten(0, 1), result, lengths, torch.arange(count) * longest, starts)


@macro("PackedDataBlock")
def packed_data_block(lowering: Lowering, node: Node, *inputs: Value) -> Value:
    """Runs a subgraph on padded batches of sequences that are stored end to end."""
    limits, batch, count = (
        node["maxSequenceLengths"],
        node["callbackBatchSize"],
        inputs[-1].shape[0],
    )
    if len(inputs) != 3 * len(limits) + 2:
        raise ValueError(
            "it takes data, offsets and lengths for each of maxSequenceLengths, and then the "
            "result's offsets and lengths"
        )
    if batch < 1 or count % batch:
        raise ValueError(f"callbackBatchSize, {batch}, must divide the {count} sequences")
    check_size([node["resultSize"]])
    columns = []
    for index, longest in enumerate(limits):
        check_size([count, longest])
        unpack = functools.partial(_unpacked, longest=longest)
        padded = lowering.emit(unpack, node, *inputs[3 * index : 3 * index + 3])
        columns.append(lowering.emit_all(lambda _, x: x.split(batch), node, padded))
    results = [
        lowering.graph(node, node["callback"], items) for items in zip(*columns, strict=True)
    ]
    if len(results[0]) != 1:
        raise ValueError(f"its callback must have one output, not {len(results[0])}")
    return lowering.emit(_packed, node, *inputs[-2:], *(result for (result,) in results))
