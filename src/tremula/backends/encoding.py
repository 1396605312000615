"""A schedule as a list of integers, which ``interpreter.cpp`` reads back in the same order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tremula.graph import Key, Spec
from tremula.transforms.routine import Routine
from tremula.transforms.schedule import (
    ROUND,
    Action,
    Actions,
    Copy,
    Drop,
    Evict,
    If,
    Index,
    Make,
    Ref,
    Repeat,
    Run,
    Schedule,
    Send,
)

_KINDS = (Run, Repeat, If, Send, Copy, Make, Drop, Evict)
Entry = tuple[int, bool, Sequence[Key]]
"""A routine's address, whether it is flat, and the tensors that follow its arguments."""
Words = list[int]


def each(encode: Callable[[Any], Words], items: Sequence[Any]) -> Words:
    return [len(items), *(word for item in items for word in encode(item))]


class Encoder:
    def __init__(self, given: Sequence[Key], entries: Mapping[Routine, Entry]) -> None:
        """The tensors that the interpreter is ``given`` have the first registers."""
        self._registers = {key: number for number, key in enumerate(given)}
        self._counters, self._entries = {ROUND: 0}, entries

    def schedule(self, schedule: Schedule) -> Words:
        body = each(self._action, schedule.body)
        return [len(self._registers), len(self._counters), *body]

    def _action(self, action: Action) -> Words:
        """Every kind has the same fields: two numbers, three lists of tensors, and two bodies."""
        numbers = [0, 0]
        bodies: list[Actions] = [(), ()]
        operands: list[tuple[Ref, Spec | None]] = []
        results: Sequence[Ref] = []
        dropped: Sequence[Ref] = []
        match action:
            case Run(routine):
                numbers[0], numbers[1], extras = self._entries[routine]
                operands = [(action.ref(key), spec) for key, spec in routine.arguments.items()]
                operands += [(Ref(key), None) for key in extras]
                results, dropped = action.refs(routine.results), action.refs(action.consumes)
            case Repeat(counter, times, body):
                numbers, bodies = [self._counter(counter), times], [body, ()]
            case If(flag, then, otherwise):
                operands, bodies = [(flag, None)], [then, otherwise]
            case Send(source, target) | Copy(source, target):
                operands, results = [(source, None)], [target]
            case Make(target, spec):
                operands, results = [(Ref(Key("form", spec)), spec)], [target]
            case Drop(dropped) | Evict(dropped):
                pass
        words = [_KINDS.index(type(action)), *map(int, numbers)]
        words += each(lambda pair: self._ref(*pair), operands) + each(self._ref, results)
        words += each(self._ref, dropped)
        return words + [word for body in bodies for word in each(self._action, body)]

    def _ref(self, ref: Ref, spec: Spec | None = None) -> Words:
        register = self._registers.setdefault(ref.key, len(self._registers))
        strides = spec.stride() if spec else ()
        chunk = each(self._index, [] if ref.chunk is None else [ref.chunk])
        return [register, *each(self._index, ref.rows), *chunk, len(strides), *strides]

    def _index(self, index: Index) -> Words:
        terms = each(lambda term: [self._counter(term[0]), term[1]], index.terms)
        return [index.offset, index.period, *terms]

    def _counter(self, name: str) -> int:
        return self._counters.setdefault(name, len(self._counters))
