"""A schedule: what one call does, as a tree of plain data that prints.

Actions name tensors by key. A *slot* exists throughout the call, and is changed in place. A
*value* is made by one action, and exists until it is dropped.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tremula.graph import Key, Spec
from tremula.transforms.routine import Routine

ROUND = "round"
"""The counter of the outermost loop."""


class Index(NamedTuple):
    """``offset``, plus a multiple of the counter of each of some enclosing loops."""

    offset: int = 0
    terms: tuple[tuple[str, int], ...] = ()
    period: int = 0
    """Unless it is 0, the index wraps round at this number."""

    def at(self, counters: Mapping[str, int]) -> int:
        total = self.offset
        for counter, factor in self.terms:
            total += counters[counter] * factor
        return total % self.period if self.period else total

    def __str__(self) -> str:
        parts = [name if factor == 1 else f"{factor} {name}" for name, factor in self.terms]
        parts += [str(self.offset)] if self.offset or not parts else []
        text = " + ".join(parts).replace("+ -", "- ")
        return f"({text}) mod {self.period}" if self.period else text


class Ref(NamedTuple):
    key: Key
    rows: tuple[Index, ...] = ()
    """Selects along the tensor's leading axes."""
    chunk: Index | None = None
    """In a pipeline, several chunks' values of one key exist at once."""

    def __str__(self) -> str:
        name = self.key.kind + ("" if self.key.name is None else f" {self.key.name}")
        name += "" if self.chunk is None else f" of chunk {self.chunk}"
        return name + "".join(f"[{row}]" for row in self.rows)


class Role(NamedTuple):
    track: str = ""
    """A stage, or what runs outside the stages."""
    work: str = ""


@dataclass(frozen=True, eq=False)
class Run:
    """One routine may run in many places, on other tensors each time."""

    routine: Routine
    binding: Mapping[Key, Key | Ref] = field(default_factory=dict)
    """What the routine's own keys stand for here. By default, for themselves."""
    constants: Mapping[Key, Tensor] = field(default_factory=dict)
    """Values that some of the routine's constants have here, in place of their own."""
    prelude_constants: Mapping[Key, Tensor] = field(default_factory=dict)
    consumes: tuple[Key, ...] = ()
    """The arguments that are values at their last use. They are dropped as the routine starts."""
    role: Role = field(default_factory=Role)
    number: Index = field(default_factory=Index)
    """The call's chunk or, for an update, its round."""

    def ref(self, key: Key) -> Ref:
        bound = self.binding.get(key, key)
        return bound if isinstance(bound, Ref) else Ref(bound)

    def refs(self, keys: Iterable[Key]) -> list[Ref]:
        return [self.ref(key) for key in keys]


class Repeat(NamedTuple):
    counter: str
    times: int
    body: "Actions"


class If(NamedTuple):
    flag: Ref
    """A Boolean scalar."""
    then: "Actions"
    otherwise: "Actions" = ()


class Send(NamedTuple):
    """Makes a value on a device. If the source is there already, the two share their memory."""

    source: Ref
    target: Ref
    device: torch.device


class Copy(NamedTuple):
    """Overwrites a tensor that exists."""

    source: Ref
    target: Ref
    wait: bool = True


class Make(NamedTuple):
    """Makes a value whose rows are yet to be written."""

    target: Ref
    spec: Spec
    device: torch.device


class Drop(NamedTuple):
    values: tuple[Ref, ...]


class Evict(NamedTuple):
    """Lets off-chip slots leave memory."""

    slots: tuple[Ref, ...]


Action = Run | Repeat | If | Send | Copy | Make | Drop | Evict
Actions = tuple[Action, ...]


def rewritten(actions: Iterable[Action], leaf: Callable[[Action], Iterable[Action]]) -> Actions:
    """With each action that has no body replaced by what ``leaf`` makes of it."""
    result: list[Action] = []
    for action in actions:
        match action:
            case Repeat(counter, times, body):
                result.append(Repeat(counter, times, rewritten(body, leaf)))
            case If(flag, then, otherwise):
                result.append(If(flag, rewritten(then, leaf), rewritten(otherwise, leaf)))
            case _:
                result += leaf(action)
    return tuple(result)


def rebound(action: Action, change: Callable[[Ref], Ref]) -> Action:
    """With ``change`` applied to every reference in it."""
    match action:
        case Run(routine):
            keys = [*routine.arguments, *routine.results]
            keys += routine.prelude.arguments if routine.prelude else ()
            return replace(action, binding={key: change(action.ref(key)) for key in keys})
        case Repeat(counter, times, body):
            return Repeat(counter, times, tuple(rebound(inner, change) for inner in body))
        case If(flag, then, otherwise):
            branches = (tuple(rebound(inner, change) for inner in b) for b in (then, otherwise))
            return If(change(flag), *branches)
        case Send(source, target) | Copy(source, target):
            return action._replace(source=change(source), target=change(target))
        case Make(target):
            return action._replace(target=change(target))
        case Drop(refs) | Evict(refs):
            return type(action)(tuple(map(change, refs)))


def walk(actions: Iterable[Action], times: int = 1) -> Iterator[tuple[Action, int]]:
    """Every action in a tree, with the most times that it runs."""
    for action in actions:
        yield action, times
        match action:
            case Repeat(_, count, body):
                yield from walk(body, times * count)
            case If(_, then, otherwise):
                yield from walk((*then, *otherwise), times)


def runs_in(actions: Iterable[Action]) -> list[Run]:
    return [action for action, _ in walk(actions) if isinstance(action, Run)]


def refs_in(actions: Iterable[Action]) -> Iterator[Ref]:
    for action, _ in walk(actions):
        match action:
            case Run(routine):
                yield from action.refs([*routine.arguments, *routine.results])
            case If(ref) | Make(ref):
                yield ref
            case Send(source, target) | Copy(source, target):
                yield from (source, target)
            case Drop(refs) | Evict(refs):
                yield from refs


@dataclass(frozen=True, eq=False)
class Schedule:
    """``body``, so many times. After each round the state is whole, and Ctrl-C may end the call."""

    rounds: int
    body: Actions

    def __str__(self) -> str:
        return "\n".join(_lines([Repeat(ROUND, self.rounds, self.body)], ""))


def _lines(actions: Iterable[Action], indent: str) -> Iterator[str]:
    for action in actions:
        match action:
            case Run(routine):
                unit = "update" if action.role.work == "update" else "chunk"
                yield f"{indent}run {routine.name} on {routine.device}, {unit} {action.number}"
            case Repeat(counter, times, body):
                yield f"{indent}for {counter} in range({times}):"
                yield from _lines(body, indent + "  ")
            case If(flag, then, otherwise):
                for head, branch in ((f"if {flag}", then), ("else", otherwise)):
                    yield from [f"{indent}{head}:", *_lines(branch, indent + "  ")] * bool(branch)
            case Send(source, target, device):
                yield f"{indent}send {source} to {device}" + f" as {target}" * (source != target)
            case Copy(source, target):
                yield f"{indent}copy {source} to {target}"
            case Make(target, spec):
                yield f"{indent}make {target} of shape {list(spec.shape)}"
            case Drop(refs) | Evict(refs):
                more = f" and {len(refs) - 1} more" * (len(refs) > 1)
                yield f"{indent}{type(action).__name__.lower()} {refs[0]}{more}"
