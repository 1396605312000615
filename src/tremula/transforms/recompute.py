"""Parts a segment's forward pass from its backward pass, with a stash between them."""

import enum
from collections.abc import Collection

from torch import Tensor, fx

from tremula.graph import Graph, Key, ancestors, descendants, is_view, value
from tremula.ops import primitives

_HOST_CALL = primitives.host_call.default


class Origin(enum.Enum):
    """The note on a node in a graph of both passes. What stores their results has none."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    SNAPSHOT = enum.auto()
    """A copy of what the forward pass overwrites, which the backward pass cannot make again."""


def split_passes(
    joint: Graph, forward_outputs: Collection[Key], recompute: bool, label: int
) -> tuple[Graph, Graph]:
    """The forward graph, which also returns the stash, and the backward graph, which reads it.

    With ``recompute``, the stash is only the segment's inputs, and the backward graph starts
    by running the forward pass again. Views, and whatever follows from the weights alone, are
    always made again: stashing them would keep a copy for each micro-batch in flight.
    """
    forward_nodes = {node for node in joint.nodes if node.meta["note"] is Origin.FORWARD}
    snapshots = {node for node in joint.nodes if node.meta["note"] is Origin.SNAPSHOT}
    per_chunk = [n for k, n in joint.inputs.items() if k.kind in ("input", "cut", "random")]
    varying = descendants([*per_chunk, *snapshots])

    def is_stashed(node: fx.Node) -> bool:
        if node in snapshots:
            return True
        if node in forward_nodes and any(n.target is _HOST_CALL for n in node.all_input_nodes):
            return True  # It may have side effects, so it must not run again.
        if recompute or node not in forward_nodes:
            return False
        return node in varying and not is_view(node) and isinstance(value(node), Tensor)

    late = {key: node for key, node in joint.outputs.items() if key not in forward_outputs}
    needed = ancestors(late.values(), lambda node: not is_stashed(node))
    stashed = [node for node in joint.nodes if node in needed and is_stashed(node)]
    stash = {node: Key("stash", (label, number)) for number, node in enumerate(stashed)}
    early = {key: joint.outputs[key] for key in forward_outputs}
    forward = joint.extract(early | {key: node for node, key in stash.items()})
    return forward, joint.extract(late, stash)
