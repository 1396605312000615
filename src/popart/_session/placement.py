"""Gives each node of a lowered model its IPU, pipeline stage and execution phase."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from popart._dialect import names
from popart._enums import RecomputationType, RecomputeType, VirtualGraphMode
from popart._errors import popart_exception
from popart._options import SessionOptions
from tremula.onnx import Graph, Node, Value, describe
from tremula.program import Block

_MOST_LISTED = 10


def place(graph: Graph, options: SessionOptions, ipus: int | None) -> dict[Node, Block]:
    """``ipus`` is the number that one replica has, if there is a limit."""
    nodes, mode = [step.node for step in graph.steps], options.virtualGraphMode
    phases = options.executionPhaseSettings.phases
    automatic = options.autoRecomputation is not RecomputationType.NoRecompute
    by_hand = any(n.annotations.get(names.RECOMPUTE) == RecomputeType.Recompute for n in nodes)
    if automatic and by_hand and phases < 2:
        raise popart_exception("A mixture of auto and manual recomputation is not supported")
    if mode is VirtualGraphMode.Off or not nodes:
        return {}
    if mode is VirtualGraphMode.ExecutionPhases:
        blocks = _phased(graph, options, ipus or 1)
    elif mode is VirtualGraphMode.Auto:
        blocks = [Block(ipu, ipu) for ipu in _automatic(graph, options, ipus or 1)]
    else:
        blocks = _manual(nodes, options)
    if options.enablePipelining:
        _check_stages(graph, blocks)
    return dict(zip(nodes, blocks, strict=True))


def _listed(nodes: Sequence[Node]) -> str:
    texts = list(dict.fromkeys(describe(node.proto) for node in nodes))
    more = f" and {len(texts) - _MOST_LISTED} more" if len(texts) > _MOST_LISTED else ""
    return ", ".join(texts[:_MOST_LISTED]) + more


def _indices(nodes: Sequence[Node], name: str) -> list[Any]:
    """Each node's annotation, or None."""
    found = [node.annotations.get(name) for node in nodes]
    for node, index in zip(nodes, found, strict=True):
        if index is not None and not isinstance(index, int):
            raise popart_exception(f"The attribute {name} of {node} must be an integer.")
    return [None if index is None or index < 0 else index for index in found]


def _all_or_none(nodes: Sequence[Node], name: str, error: Callable[[str], str]) -> list[int] | None:
    found = _indices(nodes, name)
    missing = [node for node, index in zip(nodes, found, strict=True) if index is None]
    if 0 < len(missing) < len(nodes):
        raise popart_exception(error(_listed(missing)))
    return None if missing else found


def _manual(nodes: Sequence[Node], options: SessionOptions) -> list[Block]:
    ipus = _all_or_none(
        nodes,
        names.VIRTUAL_GRAPH,
        "Either all Ops must have their virtual graph ids set, or none must. Ops with no virtual "
        "graph id: {}".format,
    )
    if ipus is None:
        raise popart_exception(
            "SessionOptions flag virtualGraphMode is VirtualGraphMode::Manual, but no Ops have "
            "been annotated with virtual graph information. Use Builder.virtualGraph."
        )
    stages = None
    if options.enablePipelining:
        stages = _all_or_none(
            nodes,
            names.PIPELINE_STAGE,
            "Only some ops have had their pipeline stage set. Ops missing the pipeline stage: "
            "{}".format,
        )
    return [Block(stage, ipu) for stage, ipu in zip(stages or ipus, ipus, strict=True)]


def _split(graph: Graph, shares: Sequence[float]) -> list[int]:
    """Each step's piece. Pieces are runs of steps, and hold about their share of the memory."""
    seen: set[Value] = set()
    costs = []
    for step in graph.steps:
        fresh = {*step.operands(), *step.outputs} - seen
        seen |= fresh
        costs.append(1 + sum(value.tensor.numel() * value.tensor.itemsize for value in fresh))
    before = np.cumsum([0, *costs]) / sum(costs)
    cuts = [0]
    for left, target in zip(range(len(shares) - 1, 0, -1), np.cumsum(shares), strict=False):
        nearest = int(np.abs(before - target / sum(shares)).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), len(costs) - left))
    return [sum(cut <= index for cut in cuts[1:]) for index in range(len(costs))]


def _automatic(graph: Graph, options: SessionOptions, ipus: int) -> list[int]:
    shares = options.virtualGraphSplitRatios or [1.0] * ipus
    if len(shares) != ipus or not min(shares) > 0:
        raise popart_exception(
            f"virtualGraphSplitRatios needs {ipus} positive numbers, one an IPU, not {shares}."
        )
    if len(graph.steps) < ipus:
        raise popart_exception(
            f"[AutoVirtualGraph] Couldn't find enough splits for {ipus} IPUs. Only found "
            f"{len(graph.steps)}"
        )
    return _split(graph, shares)


def _phased(graph: Graph, options: SessionOptions, ipus: int) -> list[Block]:
    """A node without a phase stays in that of the node before it."""
    nodes, settings = [step.node for step in graph.steps], options.executionPhaseSettings
    phases = _indices(nodes, names.EXECUTION_PHASE)
    if all(phase is None for phase in phases):
        phases = _split(graph, [1.0] * max(min(settings.phases, len(nodes)), 1))
    blocks, phase = [], 0
    for own, ipu in zip(phases, _indices(nodes, names.VIRTUAL_GRAPH), strict=True):
        phase = phase if own is None else own
        ipu = phase % max(min(settings.stages, ipus), 1) if ipu is None else ipu
        blocks.append(Block(ipu, ipu, phase))
    return blocks


def _check_stages(graph: Graph, blocks: Sequence[Block]) -> None:
    for stage, count in Counter(block.stage for block in set(blocks)).items():
        if count > 1:
            members = [s.node for s, b in zip(graph.steps, blocks, strict=True) if b.stage == stage]
            ipus = sorted({block.ipu for block in blocks if block.stage == stage})
            raise popart_exception(
                f"Ops [{_listed(members)}] have the same pipeline stage {stage}, but different "
                f"virtual graph ids {ipus}. All ops with the same pipeline stage must also have "
                "the same virtual graph id"
            )
    made: dict[Any, tuple[Node, int]] = {}
    for step, block in zip(graph.steps, blocks, strict=True):
        for producer, stage in (made[value] for value in step.operands() if value in made):
            if stage > block.stage:
                raise popart_exception(
                    f"Tensor {producer.proto.output[0]} is consumed in an earlier pipeline stage "
                    f"than it is produced: {step.node} is in stage {block.stage}, and "
                    f"{producer} in stage {stage}."
                )
        made.update(dict.fromkeys(step.outputs, (step.node, block.stage)))


def check_depth(
    graph: Graph,
    blocks: dict[Node, Block],
    watched: Sequence[str],
    options: SessionOptions,
    batches: int,
) -> None:
    """There must be a micro-batch for each stage, those of the backward pass included."""

    def stages(first: int) -> int:
        later = sorted({(b.stage, b.ipu) for b in blocks.values() if b.stage >= first})
        return len(list(itertools.groupby(ipu for _, ipu in later)))

    weights = {graph.named[name] for name in (*graph.state, *watched)} if graph.training else set()
    trained = [blocks[s.node].stage for s in graph.steps if weights.intersection(s.operands())]
    needed = stages(0) + (stages(min(trained)) - 1 if trained else 0)
    what, depth = "batchesPerStep", batches
    if options.enableGradientAccumulation:
        what, depth = "gradient accumulation factor", options.accumulationFactor
    if depth < needed:
        raise popart_exception(
            f"For pipelining, depth ({what}) must equal at least the number of pipeline stages "
            f"({needed})"
        )


def check_ipus(blocks: dict[Node, Block], ipus: int | None) -> None:
    for node, block in blocks.items():
        if ipus is not None and block.ipu >= ipus:
            raise popart_exception(
                f"{node} has been assigned to an invalid virtual graph {block.ipu}. "
                f"numIPUs = {ipus}."
            )
