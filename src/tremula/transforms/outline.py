"""Finds a forward graph's repeated layers, so that each is lowered once.

Kernel rows have been chosen by then, so no boundary cuts through a row's pattern.
"""

import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from tremula.graph import Graph, ancestors, value
from tremula.kernels.choice import Step
from tremula.kernels.rows import Match
from tremula.ops import primitives
from tremula.program import RANDOM
from tremula.transforms.repeats import Item, Part, Stretches, Worth, spelling

aten = torch.ops.aten
WORTH = Worth(each=8, spared=100)
STRIDED = (aten.as_strided.default, aten.as_strided_scatter.default)
"""They depend on where their operand lies in memory, which a call does not keep."""
_VIEW_BOUND = (*STRIDED, aten._conj.default, aten._neg_view.default)
"""Nor does it keep the mark of a conjugate view, which the readers were traced with."""
_ALONE = (primitives.watch.default, primitives.host_call.default)
_TAKE_NUMBERS: dict[Any, torch.dtype] = {
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.add.Tensor), torch.float32),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), torch.float32),
    **dict.fromkeys((aten.lt.Scalar, aten.ge.Scalar), torch.float32),
    aten.bitwise_xor.Scalar: torch.int64,
}
"""For operands of this type, a tensor means the same as the number. Layers often differ in such
numbers: their random streams, and their rates of dropout."""


class Layer(NamedTuple):
    """Some steps. Layers with equal signatures compute one function of inputs and numbers."""

    steps: Sequence[Step]
    inputs: Sequence[fx.Node] = ()
    outputs: Sequence[fx.Node] = ()
    numbers: Sequence[fx.Node] = ()
    """The steps whose second argument is a number that differs between the copies."""
    signature: Hashable = None
    """None for steps that are not worth a call."""
    copies: int = 1


def _has_number(step: Step) -> bool:
    if isinstance(step, Match) or step.target not in _TAKE_NUMBERS or step.kwargs:
        return False
    x, number = step.args
    fits = isinstance(x, fx.Node) and value(x).dtype == _TAKE_NUMBERS[step.target]
    return fits and isinstance(number, int | float)


def _items(steps: Sequence[Step], rules: Sequence[Graph]) -> list[Item]:
    def arguments(node: fx.Node) -> Any:
        if node.target is primitives.with_gradient.default:
            return *node.args[:-1], rule_numbers[node.args[-1]]  # type: ignore[index]
        return node.args[:1] if _has_number(node) else node.args

    spelled: dict[Hashable, int] = {}
    rule_numbers = [spelled.setdefault(_rule_spelling(rule), n) for n, rule in enumerate(rules)]
    items, present = [], set(steps)
    kind: Hashable
    for step in steps:
        if isinstance(step, Match):
            reads = list(dict.fromkeys(step.operands))
            inside = ancestors(step.outputs, lambda node: node not in reads).difference(reads)  # noqa: B023
            nodes = sorted(node for node in inside if node.op != "placeholder")
            kind = spelling(nodes, [*step.operands, *step.outputs], reads), len(step.inputs)
            items.append(Item(kind, reads, step.outputs, len(nodes), [step]))
        elif step.target is not operator.getitem:
            parts = [x for x in step.users if x.target is operator.getitem and x in present]
            nodes, reads = [step, *sorted(parts)], []
            kind = step if step.target in _ALONE else None, spelling(nodes, (), reads, arguments)
            items.append(Item(kind, reads, nodes[1:] or nodes, 1, nodes))
    return items


def _rule_spelling(rule: Graph) -> Hashable:
    if rule.constants or RANDOM in rule.inputs or rule.uses(_ALONE):
        return rule
    return tuple(rule.inputs), spelling(rule.nodes, rule.outputs.values(), [*rule.inputs.values()])


def outline(
    graph: Graph,
    steps: Sequence[Step],
    rules: Sequence[Graph],
    wanted: Collection[fx.Node],
    has_peers: bool,
) -> list[Layer]:
    """``steps``, in layers. ``wanted`` are the nodes that a gradient comes back to.

    If the graph ``has_peers``, the whole of it may be a copy of one of them.
    """
    if len(graph.nodes) <= (WORTH.each if has_peers else WORTH.spared) or graph.uses(_VIEW_BOUND):
        return [Layer(steps)]

    def describe(node: fx.Node) -> Hashable:
        return value(node).shape, value(node).dtype, node in wanted

    items = _items(steps, rules)
    parts = Stretches(items, graph.outputs.values(), describe).parts(WORTH)
    whole = has_peers and len(parts) == 1 and not graph.uses(_ALONE)
    whole &= not any(RANDOM in rule.inputs or rule.uses(_ALONE) for rule in rules)
    alike: dict[Hashable, list[Part]] = {}
    for part in parts:
        alike.setdefault(part.signature, []).append(part)
    layers = {id(part): x for group in alike.values() for part, x in _layers(group, whole)}
    return [layers[id(part)] for part in parts]


def _layers(group: Sequence[Part], whole: bool) -> list[tuple[Part, Layer]]:
    steps = [[step for item in part.items for step in item.work] for part in group]
    if len(group) == 1 and not whole:
        return [(group[0], Layer(steps[0]))]
    numbers: dict[int, str | None] = {}
    for at in (at for at, step in enumerate(steps[0]) if _has_number(step)):
        first, *others = {repr(own[at].args[1]) for own in steps}
        is_stream = steps[0][at].target is aten.bitwise_xor.Scalar
        numbers[at] = None if others or is_stream else first
    lifted = [at for at, number in numbers.items() if number is None]
    signature = group[0].signature, tuple(numbers.values())
    return [
        (part, Layer(own, *part[1:3], [own[at] for at in lifted], signature, len(group)))
        for part, own in zip(group, steps, strict=True)
    ]
