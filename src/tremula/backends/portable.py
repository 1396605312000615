"""A routine's graph as plain data, which another process can compile.

That process lacks the operators that the user's program has registered. So each of them becomes
a call of ``opaque``, of which Inductor knows only the results' forms, and which runs the real
operator here. The same keeps an operator from Inductor where its code for it is wrong. A CPU
kernel becomes one of ``REPLAYS``, which is like ``opaque``, but which ``replay.py`` takes over.
"""

import hashlib
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import Spec, add_call, namespace_of, value
from tremula.kernels.library import IMPLEMENTATIONS, SLOT_UPDATES
from tremula.kernels.rows import results
from tremula.ops import exchange
from tremula.ops.primitives import library, primitives

_IN_EVERY_PROCESS = {"aten", "prims", "mkl", "mkldnn", "tremula_kernels"}


@dataclass(frozen=True)
class _Ref:
    """Stands for a tensor among a call's arguments."""

    position: int


@dataclass(frozen=True)
class _Call:
    target: str
    operands: Any
    """The positional arguments, and the named ones."""

    @classmethod
    def of(cls, target: Any, operands: Any, positions: dict[fx.Node, int]) -> "_Call":
        name = "getitem" if target is operator.getitem else str(target)
        return cls(name, _plain(operands, positions))

    @property
    def function(self) -> Any:
        if self.target == "getitem":
            return operator.getitem
        return operator.attrgetter(self.target)(torch.ops)

    def filled(self, values: list[Any]) -> Any:
        return fx.node.map_aggregate(
            self.operands, lambda x: values[x.position] if isinstance(x, _Ref) else x
        )


def _plain(item: Any, positions: dict[fx.Node, int]) -> Any:
    if isinstance(item, dict):
        return {name: _plain(x, positions) for name, x in item.items()}
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(_plain(x, positions) for x in item)
    return _Ref(positions[item]) if isinstance(item, fx.Node) else item


@dataclass(frozen=True)
class _Opaque:
    call: _Call
    results: dict[int | None, Spec]
    """Those that are used, by position. A lone result has none."""
    device: torch.device

    @property
    def number(self) -> int:
        """The same in every run, since cached code holds it."""
        return int(hashlib.sha256(repr(self).encode()).hexdigest()[:15], 16)


_opaque_calls: dict[int, _Opaque] = {}


def run_opaque(inputs: list[Tensor], number: int) -> list[Tensor]:
    opaque = _opaque_calls[number]
    args, kwargs = opaque.call.filled(inputs)
    function = opaque.call.function
    returned = IMPLEMENTATIONS.get(function, function)(*args, **kwargs)
    tensors = (returned if at is None else returned[at] for at in opaque.results)
    return [
        x if Spec.of(x) == spec and not x.storage_offset() else spec.empty(x.device).copy_(x)
        for x, spec in zip(tensors, opaque.results.values(), strict=True)
    ]


def _forms_of_opaque(inputs: list[Tensor], number: int) -> list[Tensor]:
    opaque = _opaque_calls[number]
    return [spec.empty(opaque.device) for spec in opaque.results.values()]


library.define("opaque(Tensor[] inputs, int number) -> Tensor[]")
library.impl("opaque", run_opaque, "CompositeExplicitAutograd")
torch.library.register_fake("tremula::opaque", _forms_of_opaque, lib=library)


def _define_replay(count: int) -> Any:
    """Inductor calls Python for an operator that returns a list, so each count has its own.

    The one with no result changes its first operand.
    """
    slot, returned = "" if count else "Tensor(a!) slot, ", ", ".join(["Tensor"] * count)
    name = library.define(f"replay_{count}({slot}Tensor[] inputs, int number) -> ({returned})")

    def forms(*operands: Any) -> Any:
        found = _forms_of_opaque(*operands[-2:])
        return found[0] if count == 1 else tuple(found) or None

    torch.library.register_fake(f"tremula::{name}", forms, lib=library)
    return getattr(primitives, name).default


REPLAYS = [_define_replay(count) for count in range(9)]


@dataclass(frozen=True)
class PortableGraph:
    """Its ``repr`` has no names of the model's, so layers that are alike have the same."""

    arguments: tuple[Spec, ...]
    device: torch.device
    calls: tuple[_Call, ...]
    results: tuple[int, ...]
    opaque: tuple[_Opaque, ...]

    @classmethod
    def of(
        cls, graph: fx.Graph, arguments: list[Spec], device: torch.device, kept: Collection[str]
    ) -> "PortableGraph":
        """The operators named in ``kept`` run as they do in PyTorch. This changes ``graph``."""
        exchange.keep_order(graph)
        opaque = tuple(_hide_operators(graph, device, kept))
        _opaque_calls.update((each.number, each) for each in opaque)
        *nodes, output = graph.nodes
        positions = {node: position for position, node in enumerate(nodes)}
        calls = (_Call.of(n.target, (n.args, n.kwargs), positions) for n in nodes[len(arguments) :])
        returned = tuple(positions[node] for node in output.args[0])
        return cls(tuple(arguments), device, tuple(calls), returned, opaque)

    def module(self) -> fx.GraphModule:
        _opaque_calls.update((each.number, each) for each in self.opaque)
        graph = fx.Graph()
        nodes = [graph.placeholder(f"a{i}") for i in range(len(self.arguments))]
        for call in self.calls:
            nodes.append(add_call(graph, call.function, *call.filled(nodes)))
        graph.output(tuple(nodes[position] for position in self.results))
        return fx.GraphModule(torch.nn.Module(), graph)


def _hide_operators(
    graph: fx.Graph, device: torch.device, kept: Collection[str]
) -> Iterator[_Opaque]:
    for node in list(graph.nodes):
        namespace = namespace_of(node)
        replayed = namespace == "tremula_kernels" and device.type == "cpu"
        known = namespace in _IN_EVERY_PROCESS and str(node.target) not in kept
        live = node.users or (replayed and node.target in SLOT_UPDATES.values())
        if not live or (known and not replayed):
            continue
        inputs, fake = node.all_input_nodes, value(node)
        used: Any = {None: node} if isinstance(fake, Tensor) else results(node)
        call = _Call.of(node.target, (node.args, node.kwargs), {x: i for i, x in enumerate(inputs)})
        opaque = _Opaque(call, {at: Spec.of(value(x)) for at, x in used.items()}, device)
        replayed &= len(used) < len(REPLAYS)
        target = REPLAYS[len(used)] if replayed else primitives.opaque.default
        operands = (inputs,) if used else (inputs[0], inputs[1:])
        with graph.inserting_before(node):
            hidden = add_call(graph, target, (*operands, opaque.number), {})
            places = {
                at: hidden
                if target is REPLAYS[1]
                else add_call(graph, operator.getitem, (hidden, i), {})
                for i, at in enumerate(used)
            }
        parts = {node: None} if None in used else {user: user.args[1] for user in node.users}
        for old, at in parts.items():
            places[at].meta = dict(old.meta)
            old.replace_all_uses_with(places[at])
        for old in dict.fromkeys([*parts, node]):
            graph.erase_node(old)
        yield opaque
