"""Loops and branches in a traced step, and the part of the schedule that runs them.

No back end sees one: ``split`` cuts a graph at each, and makes routines of its body.
"""

from collections.abc import Iterator, Sequence

import torch

from tremula._torch.nested import Nested
from tremula.graph import Graph, Key, Spec, value
from tremula.transforms.items import Inner
from tremula.transforms.schedule import Action, Copy, If, Index, Make, Ref, Repeat, Send


def _specs(graph: Graph) -> list[Spec]:
    return [Spec.of(value(node)) for node in graph.outputs.values()]


class Loop(Nested):
    """Its operands are the carried values, the sequences, and then what all trips share.

    The body takes ``Key("operand", i)``, with a row in place of each sequence. It gives the carried
    values, and then a row of each other result.
    """

    __name__ = "loop"

    def __init__(
        self, body: Graph, carried: int, sequences: int, trips: int, reverse: bool
    ) -> None:
        specs = _specs(body)
        super().__init__([*specs[:carried], *(_stacked(x, trips) for x in specs[carried:])])
        self.body, self._carried, self._sequences = body, carried, sequences
        self._trips, self._reverse = trips, reverse

    def actions(
        self,
        name: str,
        operands: Sequence[Ref],
        results: Sequence[Ref],
        device: torch.device,
        inner: Inner,
    ) -> Iterator[Action]:
        count, last = self._carried, self._trips - 1
        row = (Index(last, ((name, -1),)) if self._reverse else Index(0, ((name, 1),)),)
        refs = {
            Key("operand", i): ref for i, ref in enumerate([*results[:count], *operands[count:]])
        }
        for i in range(count, count + self._sequences):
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
        yield Repeat(name, self._trips, (*inner(name, self.body, refs), *after))


def _stacked(row: Spec, trips: int) -> Spec:
    strides = (row.numel, *torch.empty_like(row.empty("meta")).stride())
    return Spec.of(Spec((trips, *row.shape), row.dtype, strides).empty("meta"))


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
