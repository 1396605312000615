"""Loops and branches: nodes that hold their bodies, and the part of the schedule that runs them.

``nesting`` makes them in a Program, and ``loops`` lowers each to a forward and a backward one. No
back end sees any: ``split`` cuts a graph at each, and makes routines of its body.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from tremula._torch.nested import Nested
from tremula.graph import Graph, Key, Spec, value
from tremula.transforms.schedule import Action, Actions, Copy, If, Index, Make, Ref, Repeat, Send

Inner = Callable[[str, Graph, Mapping[Key, Ref]], Actions]
"""The actions that compute a named graph, given what its inputs and outputs stand for."""


def _specs(graph: Graph) -> list[Spec]:
    return [Spec.of(value(node)) for node in graph.outputs.values()]


class Loop(Nested):
    """Its operands are the carried values, the sequences, and then what all trips share.

    The body takes ``Key("operand", i)``, with a row in place of each sequence. It gives the carried
    values, and then a row of each other result.
    """

    __name__ = "loop"

    def __init__(
        self, body: Graph, carried: int, sequences: int, trips: int, reverse: bool = False
    ) -> None:
        specs = _specs(body)
        super().__init__([*specs[:carried], *(x.stacked(trips) for x in specs[carried:])])
        self.body, self.carried, self.sequences = body, carried, sequences
        self.trips, self._reverse = trips, reverse

    def actions(
        self,
        name: str,
        operands: Sequence[Ref],
        results: Sequence[Ref],
        device: torch.device,
        inner: Inner,
    ) -> Iterator[Action]:
        count, last = self.carried, self.trips - 1
        row = (Index(last, ((name, -1),)) if self._reverse else Index(0, ((name, 1),)),)
        refs = {
            Key("operand", i): ref for i, ref in enumerate([*results[:count], *operands[count:]])
        }
        for i in range(count, count + self.sequences):
            refs[Key("operand", i)] = operands[i]._replace(rows=row)
        made = [Ref(Key("value", (name, "trip", i))) for i in range(len(results))]
        refs |= dict(zip(self.body.outputs, made, strict=True))
        after: list[Action] = []
        for i, (result, spec) in enumerate(zip(results, self.results, strict=True)):
            if i < count:
                yield Send(operands[i], result, device)
                after.append(Send(made[i], result, device))
            else:
                yield Make(result, spec, device)
                after.append(Copy(made[i], result._replace(rows=row), wait=False))
        yield Repeat(name, self.trips, (*inner(name, self.body, refs), *after))


class Branch(Nested):
    """Its first operand is the flag. The sides take ``Key("operand", i)`` of the rest."""

    __name__ = "cond"

    def __init__(self, sides: Sequence[Graph]) -> None:
        super().__init__(_specs(sides[0]))
        self.sides = sides

    def actions(
        self,
        name: str,
        operands: Sequence[Ref],
        results: Sequence[Ref],
        device: torch.device,
        inner: Inner,
    ) -> Iterator[Action]:
        refs = {Key("operand", i): ref for i, ref in enumerate(operands[1:])}
        refs |= dict(zip(self.sides[0].outputs, results, strict=True))
        named = zip(("then", "else"), self.sides, strict=True)
        yield If(operands[0], *(inner(f"{name}, {word}", side, refs) for word, side in named))
