"""Cuts a Program into segments, which are differentiated and compiled one by one.

A cut falls between stages, at a recomputation checkpoint, and where recomputation starts or
stops. A value that crosses it is ``Key("cut", n)`` on both sides.
"""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor, fx

from tremula.graph import Graph, Key, descendants, is_view, new_bytes, value
from tremula.plan import Plan, Strategy
from tremula.program import LOSS, Block, Program, note


@dataclass(frozen=True, eq=False)
class Segment:
    graph: Graph
    stage: int
    """Counts from 0. A stage is a run of segments that the schedule treats as one."""
    ipu: int
    recompute: bool
    differentiated: frozenset[Key]
    """The inputs and outputs that the backward pass goes through."""


def _inherited_blocks(program: Program) -> dict[fx.Node, Block]:
    """Every node's block. Those outside any block join the one before them."""
    current = program.blocks[0] if program.blocks else Block(0, 0)
    blocks: dict[fx.Node, Block] = {}
    for node in program.graph.nodes:
        if node.target is operator.getitem:
            blocks[node] = blocks[node.all_input_nodes[0]]
        else:
            blocks[node] = current = note(node).block or current
    return blocks


def _stages(
    nodes: Sequence[fx.Node], position: Callable[[fx.Node], tuple[int, ...]]
) -> list[list[fx.Node]]:
    """Nodes by stage. A model that goes back to an earlier stage visits that stage twice."""
    members = set(nodes)
    if all(position(n) <= position(user) for n in nodes for user in n.users if user in members):
        nodes = sorted(nodes, key=position)
    return [list(run) for _, run in itertools.groupby(nodes, position)]


def _automatic_sections(nodes: Sequence[fx.Node]) -> dict[fx.Node, int]:
    """About sqrt(n) sections of equal memory, each cut where the least is live (Chen, 2016)."""
    index = {node: position for position, node in enumerate(nodes)}
    change = [0] * (len(nodes) + 1)
    for node in nodes:
        result = value(node)
        size = result.numel() * result.itemsize if isinstance(result, Tensor) else 2**62
        last = max((index.get(user, len(nodes) - 1) for user in node.users), default=index[node])
        change[index[node]] += size
        change[last] -= size
    live_after = list(itertools.accumulate(change))
    sizes = list(map(new_bytes, nodes))
    done = list(itertools.accumulate(sizes))
    count = max(round(math.sqrt(done[-1] / max(max(sizes), 1) / 2)), 2)
    cuts = set()
    for section in range(1, count):
        ideal, slack = done[-1] * section / count, done[-1] / count / 3
        near = [i for i in range(len(nodes) - 1) if abs(done[i] - ideal) <= slack and sizes[i]]
        near = [i + (nodes[i + 1].target is operator.getitem) * len(nodes[i].users) for i in near]
        if near:
            cuts.add(min(near, key=lambda i: (live_after[i], abs(done[i] - ideal))))
    return {node: sum(cut < position for cut in cuts) for node, position in index.items()}


def cut(program: Program, plan: Plan, by_stage: bool) -> tuple[Segment, ...]:
    """The segments, in the order of the forward pass."""
    graph, blocks = program.graph, _inherited_blocks(program)
    training = LOSS in graph.outputs
    # A view of an input costs nothing, so each segment that wants one makes its own.
    free = set(graph.inputs.values())
    free |= descendants(free, is_view)
    nodes = [node for node in graph.nodes if node not in free]

    def position(node: fx.Node) -> tuple[int, ...]:
        block = blocks[node]
        if not by_stage:
            return ()
        return ((block.phase or 0) if plan.strategy is Strategy.PHASED else block.stage, block.ipu)

    stages = _stages(nodes, position) or [[]]
    sections = {node: note(node).section for node in nodes}
    recompute_all = training and (plan.recompute or any(sections.values()))
    wants_cuts = training and (plan.recompute or plan.activation_location.off_chip)
    if wants_cuts and len(stages) == 1 and nodes and not any(sections.values()):
        sections = _automatic_sections(nodes)

    def part(node: fx.Node) -> Hashable:
        if node.target is operator.getitem:
            return part(node.all_input_nodes[0])
        return (sections[node], note(node).recompute) if training else ()

    runs = [
        (number, run)
        for number, stage in enumerate(stages)
        for run in [list(group) for _, group in itertools.groupby(stage, part)] or [[]]
    ]
    home = {node: number for number, (_, run) in enumerate(runs) for node in run}
    crossing = [n for n in nodes if any(home.get(user, -1) > home[n] for user in n.users)]
    keys = {node: Key("cut", number) for number, node in enumerate(crossing)}
    inputs = {node: key for key, node in graph.inputs.items()}
    segments = []
    for number, (stage, run) in enumerate(runs):
        last = number == len(runs) - 1
        outputs = {k: n for k, n in graph.outputs.items() if home.get(n, len(runs) - 1) == number}
        outputs |= {key: node for node, key in keys.items() if home[node] == number}
        given = {node: key for node, key in keys.items() if home[node] < number}
        part_graph = graph.extract(outputs, given)
        ends = [(key, node) for node, key in (inputs | given).items() if key in part_graph.inputs]
        segments.append(
            Segment(
                part_graph,
                stage,
                blocks[run[0]].ipu if run and by_stage else 0,
                # The last segment's backward pass follows at once, so it has nothing to save.
                not last and (recompute_all or (training and bool(note(run[0]).recompute))),
                frozenset(k for k, n in [*ends, *outputs.items()] if n in program.differentiated),
            )
        )
    return tuple(segments)
