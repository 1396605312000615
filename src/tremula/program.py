"""Program: what to compute for one micro-batch on one replica."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import fx

from tremula.graph import Graph, Key, Spec, ancestors, descendants, family_of, tensors_in, value
from tremula.plan import Grouping

LOSS = Key("loss")
RANDOM = Key("random")
"""An input that seeds random operators. It differs by step, replica and micro-batch."""


@dataclass(frozen=True)
class Block:
    """Where a part of the model runs."""

    stage: int
    ipu: int
    phase: int | None = None


@dataclass(frozen=True)
class Note:
    """What capture knows about a node besides its operator. Transforms carry it along."""

    block: Block | None = None
    section: int = 0
    """How many recomputation checkpoints come before the node."""
    recompute: int = 0
    """Nonzero if the backward pass computes the node again. Neighbouring regions differ in it."""
    loss: bool = False
    source: str | None = None


def note(node: fx.Node) -> Note:
    return node.meta["note"] or Note()


aten = torch.ops.aten
_STOP_GRADIENTS = {
    *(aten.detach, aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
    *(aten.rand_like, aten.randn_like, aten.randint_like, aten.bernoulli),
}


def passes_gradient(node: fx.Node) -> bool:
    return family_of(node) not in _STOP_GRADIENTS and any(
        tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_in(value(node))
    )


@dataclass(frozen=True, eq=False)
class Program:
    """A functional graph, and what its inputs and outputs mean.

    The graph reads ``Key("state", name)`` and ``Key("input", i)``. It writes
    ``Key("output", i)``, ``LOSS`` and, under their own keys, the state and inputs that it
    changes.
    """

    graph: Graph
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    state: Mapping[str, Spec]
    """As one replica sees it: without the group axis of per-group weights."""
    parameters: frozenset[str] = frozenset()
    """The state that may be trained."""
    statistics: frozenset[str] = frozenset()
    """The state that normalisation layers keep their running statistics in."""
    groups: Mapping[str, Grouping] = field(default_factory=dict)
    replicas: int = 1
    gradient_rules: tuple[Graph, ...] = ()
    """The backward functions that ``with_gradient`` nodes refer to."""
    gradient_outputs: Mapping[int, int] = field(default_factory=dict)
    """The outputs that are gradients, each with the number of its ``watch`` node."""
    blocks: tuple[Block, ...] = ()
    host_functions: tuple[object, ...] = ()
    """What ``host_call`` nodes run."""

    @cached_property
    def differentiated(self) -> set[fx.Node]:
        """The nodes that the backward pass goes through."""
        if LOSS not in self.graph.outputs:
            return set()
        sources = [
            *(n for k, n in self.graph.inputs.items() if self._is_parameter(k)),
            *(n for n in self.graph.nodes if n.target is torch.ops.tremula.watch.default),
        ]
        return descendants(sources, passes_gradient) & ancestors(
            [self.graph.outputs[LOSS]], passes_gradient
        )

    @cached_property
    def trainable(self) -> tuple[str, ...]:
        """The parameters that the loss has a gradient for."""
        return tuple(
            name
            for name in self.state
            if name in self.parameters
            and self.graph.inputs.get(Key("state", name)) in self.differentiated
        )

    @cached_property
    def written(self) -> tuple[str, ...]:
        """The state that the forward pass changes."""
        return tuple(name for name in self.state if Key("state", name) in self.graph.outputs)

    def transformed(self, transform: Callable[[Graph], Graph]) -> "Program":
        """With ``transform`` applied to the graph and to the gradient rules."""
        rules = tuple(map(transform, self.gradient_rules))
        return replace(self, graph=transform(self.graph), gradient_rules=rules)

    def _is_parameter(self, key: Key) -> bool:
        return key.kind == "state" and key.name in self.parameters

    def __str__(self) -> str:
        return str(self.graph)
