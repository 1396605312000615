"""Graph: a traced function of named tensors, and the few operations that all passes share."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

_set_args = fx.Node.args.fset  # type: ignore[attr-defined]  # Assignment would re-index the node.


Kind = Literal[
    # What a State holds.
    "state", "optimizer", "accumulator", "dynamic scale",
    # What a call is given, and what it gives back.
    "input", "random", "rounding", "progress", "coefficients",
    "output", "gradient", "gradient norm", "check",
    # What an executable keeps for itself.
    "constant", "frozen", "measures", "spill",
    # Values that pass between routines, or between the native interpreter's instructions.
    "value", "cut", "cotangent", "stash", "staged", "form", "extra",
    # What only a graph and its caller know.
    "loss", "mark", "watch", "assumption", "captured", "operand", "coefficient", "result",
]  # fmt: skip


class Key(NamedTuple):
    """Names a graph's input or output. Names never reach generated code."""

    kind: Kind
    name: Any = None


@dataclass(frozen=True)
class Spec:
    """A tensor without its data. ``strides`` of None means contiguous."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        strides = None if tensor.is_contiguous() else tuple(tensor.stride())
        return cls(tuple(tensor.shape), tensor.dtype, strides)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def stride(self) -> tuple[int, ...]:
        return self.empty("meta").stride()

    def dense(self) -> "Spec":
        """With its axes in the same order in memory, but no gaps and no overlaps."""
        return Spec.of(torch.empty_like(self.empty("meta")))

    def stacked(self, count: int) -> "Spec":
        """So many dense rows of this form."""
        rows = Spec((count, *self.shape), self.dtype, (self.numel, *self.dense().stride()))
        return Spec.of(rows.empty("meta"))

    def empty(self, device: torch.device | str = "cpu") -> Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def at_least_float(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


Apply = Callable[[fx.Node, tuple[Any, ...], dict[str, Any]], Any]
"""Computes a node, given the values of its arguments."""


def call(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a node as it stands, except that a view may copy: layouts change between passes."""
    if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        return args[0].reshape(args[1])
    return node.target(*args, **kwargs)  # type: ignore[operator]


@functools.lru_cache(4096)
def _stem(name: str) -> str:
    return name.partition(".")[0].strip("_")


def add_call(graph: fx.Graph, op: Any, args: Any, kwargs: Any) -> fx.Node:
    """``graph.call_function``, without its slow searches for a name and for symbolic numbers."""
    node = graph.create_node("call_function", op, name=f"{_stem(op.__name__)}_{len(graph.nodes)}")
    _set_args(node, args)
    if kwargs:
        node.kwargs = kwargs
    return node


def add_copy(graph: fx.Graph, node: fx.Node, operand: Callable[[fx.Node], fx.Node]) -> fx.Node:
    """A call like ``node``, which reads ``operand(x)`` in place of each ``x``."""
    kwargs = node.kwargs and fx.map_arg(node.kwargs, operand)
    copy = add_call(graph, node.target, fx.map_arg(node.args, operand), kwargs)
    copy.meta.update(node.meta)
    return copy


def add_input(graph: fx.Graph, like: fx.Node | None = None) -> fx.Node:
    node = graph.create_node("placeholder", "x", name=f"x_{len(graph.nodes)}")
    node.meta.update(like.meta if like else {})
    return node


def map_operands(
    node: fx.Node, function: Callable[[fx.Node], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's positional and named arguments, with ``function(x)`` in place of each node."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), function)
    return args, dict(kwargs)


def value(node: fx.Node) -> Any:
    """The fake tensor, or tuple of them, that stands for a node's result."""
    return node.meta["val"]


def tensors_in(values: Any) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and dictionaries."""
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple | dict):
        for item in values.values() if isinstance(values, dict) else values:
            yield from tensors_in(item)


def family_of(node: fx.Node) -> Any:
    """``aten.add`` for any of its overloads. None for what is not PyTorch's operator."""
    return getattr(node.target, "overloadpacket", None)


def namespace_of(node: fx.Node) -> str:
    """Inputs and ``getitem`` count as ``aten``."""
    return getattr(node.target, "namespace", "aten")


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_view(node: fx.Node) -> bool:
    """Whether a node's result shares its first operand's memory."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target is torch.ops.aten._unsafe_view.default or getattr(
        node.target, "is_view", False
    )


def new_bytes(node: fx.Node) -> int:
    """The memory that running a node allocates."""
    if node.op != "call_function" or node.target is operator.getitem or is_view(node):
        return 0
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(value(node)))


def ancestors(
    nodes: Iterable[fx.Node], through: Callable[[fx.Node], bool] = lambda node: True
) -> set[fx.Node]:
    """``nodes`` and what they are computed from, not looking past nodes that fail ``through``."""
    found, work = set(), list(nodes)
    while work:
        node = work.pop()
        if node not in found:
            found.add(node)
            if through(node):
                work += node.all_input_nodes
    return found


def descendants(
    nodes: Iterable[fx.Node], through: Callable[[fx.Node], bool] = lambda node: True
) -> set[fx.Node]:
    """``nodes`` and what is computed from them, leaving out nodes that fail ``through``."""
    found, work = set(), list(nodes)
    while work:
        node = work.pop()
        if node not in found:
            found.add(node)
            work += filter(through, node.users)
    return found


@dataclass(frozen=True, eq=False)
class Graph:
    """ATen calls with static shapes, in an order that can run. Treat it as immutable."""

    nodes: tuple[fx.Node, ...]
    inputs: Mapping[Key, fx.Node]
    outputs: Mapping[Key, fx.Node]
    constants: Mapping[Key, Tensor]
    """The values of the inputs that are fixed."""

    def run(self, load: Callable[[Key], Any], apply: Apply = call) -> dict[Key, Any]:
        """Interpret the graph. ``load`` supplies every input, constants too."""
        values = {node: load(key) for key, node in self.inputs.items()}
        for node in self.nodes:
            args, kwargs = map_operands(node, values.__getitem__)
            if node.target is operator.getitem:
                values[node] = args[0][args[1]]
            else:
                values[node] = apply(node, args, kwargs)
        return {key: values[node] for key, node in self.outputs.items()}

    def extract(
        self,
        outputs: Mapping[Key, fx.Node],
        given: Mapping[fx.Node, Key] = {},
        order: Iterable[fx.Node] | None = None,
    ) -> "Graph":
        """A copy of what computes ``outputs``, in which the ``given`` nodes become inputs."""
        needed = ancestors(outputs.values(), lambda node: node not in given)
        sources = {node: key for key, node in self.inputs.items()} | dict(given)
        graph, copies, inputs, nodes = fx.Graph(), {}, {}, []
        for node, key in sources.items():
            if node in needed:
                copies[node] = inputs[key] = add_input(graph, node)
        for node in self.nodes if order is None else order:
            if node in needed and node not in sources:
                copies[node] = add_copy(graph, node, copies.__getitem__)
                nodes.append(copies[node])
        return Graph(
            tuple(nodes),
            inputs,
            {key: copies[node] for key, node in outputs.items()},
            {key: tensor for key, tensor in self.constants.items() if key in inputs},
        )

    def uses(self, targets: Collection[Any]) -> bool:
        return any(node.target in targets for node in self.nodes)

    def __str__(self) -> str:
        lines = [f"{node} = {key.kind}({key.name!r})" for key, node in self.inputs.items()]
        for node in self.nodes:
            args = [*map(str, node.args), *(f"{name}={arg}" for name, arg in node.kwargs.items())]
            name = "getitem" if node.target is operator.getitem else node.target
            shapes = " ".join(
                f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
                for tensor in tensors_in(value(node))
            )
            lines.append(f"{node} = {name}({', '.join(args)})  # {shapes}")
        lines += [f"{key.kind}({key.name!r}, {node})" for key, node in self.outputs.items()]
        return "\n".join(lines)
