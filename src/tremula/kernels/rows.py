"""What a row of the registry is: a pattern, a condition, a cost and an implementation."""

import enum
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch.functional import bind_arguments
from tremula.graph import Graph, tensors_in, value
from tremula.kernels.library import Library

# A model of costs, in seconds. It counts work and never reads a clock, so that every run, and
# every process of a run, chooses the same rows.
CALL = 30e-6
"""Of a kernel, from Python."""
MULTIPLICATION = 1 / 60e9
"""With its addition, in one of PyTorch's products."""
BYTE = 1 / 15e9
"""Read from memory, or written to it."""


class Stage(enum.Enum):
    """When rows are chosen. Each stage sees what the earlier ones have made."""

    FORWARD = enum.auto()
    """In the forward graph of one micro-batch, for a row that brings its own backward pass."""
    TYPES = enum.auto()
    """In a routine, for a row that changes the types or forms in which other rows will compute."""
    ROUTINE = enum.auto()
    """In a routine, which holds both passes of all lanes, and the update."""
    FUSION = enum.auto()
    """In a routine, for a row that joins kernels to each other or to what surrounds them."""
    DIRECT = enum.auto()
    """Last, and only on the direct back end: Inductor does the same in its own way."""
    COMPILED = enum.auto()
    """Last, and only for Inductor."""


@dataclass(frozen=True, eq=False)
class Match:
    """``function(*inputs, *shared)`` is a better way to compute ``outputs``.

    It is traced, so it may call any operator. In the forward stage it must be differentiable,
    and ``inputs`` and ``outputs`` have an extra first axis, of lanes. What lies between the
    inputs and the outputs is dropped, unless something else reads it.
    """

    inputs: Sequence[fx.Node | None]
    outputs: Sequence[fx.Node]
    function: Callable[..., Any]
    saving: float
    """The seconds that one run gains. Of matches that overlap, the largest saving wins."""
    shared: Sequence[fx.Node | None] = ()
    """Operands that must be the same in all lanes, as weights usually are."""

    @property
    def operands(self) -> list[fx.Node]:
        return [node for node in (*self.inputs, *self.shared) if node is not None]


@dataclass(frozen=True)
class Site:
    """A graph in which to look for matches."""

    graph: Graph
    lanes: int = 1
    varying: Collection[fx.Node] = frozenset()
    """The nodes that may differ between lanes."""
    differentiated: Collection[fx.Node] = frozenset()
    """In the forward stage, the nodes that a gradient may flow through."""
    frozen: Collection[fx.Node] = frozenset()
    """In a routine, what follows from unchanging weights alone, and so is computed only once."""
    trains: bool = False
    """In a routine, whether it is a part of a training step."""

    @cached_property
    def outputs(self) -> frozenset[fx.Node]:
        return frozenset(self.graph.outputs.values())

    def only_user(self, node: fx.Node) -> fx.Node | None:
        """The reader of ``node``, if there is just one and the graph does not return ``node``."""
        return next(iter(node.users)) if len(node.users) == 1 and node not in self.outputs else None


Finder = Callable[[Site], Iterable[Match]]


@dataclass(frozen=True)
class Row:
    name: str
    stage: Stage
    find: Finder
    error: float
    """A bound on the largest error over the largest exact value, for random operands."""
    libraries: Sequence[Library] = ()
    device: str | None = "cpu"
    """None for any."""
    prepare: Callable[[Graph], Graph] | None = None
    """Rewrites a routine before its stage, in a way that pays only if this row can run."""


def at(*operators: Any) -> Callable[[Callable[[Site, fx.Node], Match | None]], Finder]:
    """Make a finder of a function that looks at one call of any of ``operators``."""

    def decorate(match: Callable[[Site, fx.Node], Match | None]) -> Finder:
        def find(site: Site) -> Iterable[Match]:
            nodes = (node for node in site.graph.nodes if node.target in operators)
            return filter(None, (match(site, node) for node in nodes))

        return find

    return decorate


def arguments(node: fx.Node) -> dict[str, Any]:
    """A call's arguments by name, with defaults. An input, or one of several results, has none."""
    if node.op == "placeholder" or node.target is operator.getitem:
        return {}
    return bind_arguments(node.target, node.args, dict(node.kwargs))


def results(node: fx.Node) -> dict[int, fx.Node]:
    """The results that are used of a call that has several, by position."""
    return {user.args[1]: user for user in node.users}  # type: ignore[misc]


def with_strides_of(node: fx.Node, x: Tensor) -> Tensor:
    """``x``, copied if its axes are not in the order in memory that ``node``'s result has."""
    order = sorted(range(x.dim()), key=lambda axis: -value(node).stride(axis))
    if x.permute(order).is_contiguous():
        return x
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])


def are_float32(*nodes: fx.Node | None) -> bool:
    tensors = tensors_in([value(node) for node in nodes if node is not None])
    return all(x.dtype == torch.float32 for x in tensors)
