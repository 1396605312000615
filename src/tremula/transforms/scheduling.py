"""Writes the schedule: accumulation, device iterations, the pipeline, and tensors' journeys."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from tremula.graph import Key, Spec, value
from tremula.kernels.frozen import recipes
from tremula.transforms.checks import Check
from tremula.transforms.layout import Life, Slot
from tremula.transforms.pipelining import Pass
from tremula.transforms.routine import Routine
from tremula.transforms.schedule import (
    ROUND,
    Action,
    Actions,
    Copy,
    Drop,
    Evict,
    Index,
    Ref,
    Repeat,
    Role,
    Run,
    Schedule,
    Send,
    rebound,
    refs_in,
    rewritten,
    runs_in,
)
from tremula.transforms.step import Step, Work

_CHUNK = "chunk"
_UPDATE = Pass(-1, False, 0)


def schedule(work: Work, input_check: Actions, checks: Mapping[Key, Check]) -> Step:
    writer = _Writer(work)
    main, early = writer.call(), writer.input_check(input_check) if input_check else None
    parts = (work.layout, work.fusion, work.stages, work.overlap, work.updates)
    return Step(*parts, main, early, checks, writer.constants, tuple(writer.preludes))


def role_of(work: Work, one: Pass) -> Role:
    if one == _UPDATE:
        return Role("Optimiser", "update")
    name = "backward" if one.backward else "forward"
    if work.layout.plan.optimizer and not one.backward and one.stage == len(work.stages) - 1:
        name = "forward and backward" if work.updates else "whole step"
    return Role(f"Stage {one.stage}", name)


class _Writer:
    def __init__(self, work: Work) -> None:
        self._work, self._slots = work, work.layout.slots
        self._rounds, self._chunks = work.rounds_and_chunks
        self._spread = len(set(work.layout.devices)) > 1
        self.constants: dict[Key, Tensor] = {}
        self.preludes: list[Run] = []
        self._constant_keys: dict[tuple[int, torch.device], Key] = {}
        self._spilled: dict[Key, int] = {}

    def call(self) -> Schedule:
        work, stages = self._work, list(enumerate(self._work.stages))
        # In the order in which one chunk meets them.
        parts = {Pass(n, False, 0): stage.forward for n, stage in stages}
        parts |= {Pass(n, True, 0): stage.backward for n, stage in reversed(stages)}
        parts[_UPDATE] = work.updates
        parts = {one: rewritten(part, self._with_fixed_operands) for one, part in parts.items()}
        self._plan_spills(parts)
        parts = self._with_drops(parts)
        body: list[Action] = []
        for ticks, times in work.periods:
            terms = ((_CHUNK, 1),) if times > 1 else ()
            actions: list[Action] = []
            for tick in ticks:
                due = [(one._replace(chunk=0), Index(one.chunk, terms)) for one in tick]
                # A copy makes both devices wait, so copies come before any computation.
                for one, chunk in due if self._spread else ():
                    actions += self._crossings(parts, one, chunk)
                for one, chunk in due:
                    actions += self._placed(parts[one], role_of(work, one), chunk)
            body += [Repeat(_CHUNK, times, tuple(actions))] if times > 1 else actions
        body += self._placed(parts[_UPDATE], role_of(work, _UPDATE), Index(self._chunks - 1))
        return Schedule(self._rounds, tuple(body))

    def input_check(self, actions: Actions) -> Schedule:
        """It takes all of a call's inputs as one chunk."""
        (actions,) = self._with_drops(
            {_UPDATE: rewritten(actions, self._with_fixed_operands)}
        ).values()
        return Schedule(1, self._staged(actions, Role("Input check", "check"), Index()))

    def _is_value(self, key: Key) -> bool:
        return key not in self._slots and key.kind not in ("constant", "frozen")

    def _with_fixed_operands(self, run: Action) -> Iterator[Action]:
        """Routines number their constants alike, so give those keys of their own."""
        if not isinstance(run, Run):
            yield run
            return
        routine = run.routine
        binding = {**run.binding, **self._own_constants(routine, run.constants)}
        if prelude := routine.prelude:
            constants = self._own_constants(prelude, run.prelude_constants)
            once = Run(prelude, {**run.binding, **constants})
            sources = {key: once.ref(key).key for key in prelude.arguments}
            contents = {k: self.constants[s] for k, s in sources.items() if s in self.constants}
            # Named by how they are made, so that all executables of a State can share them.
            frozen = {
                key: Key("frozen", (recipe, routine.arguments[key]))
                for key, recipe in recipes(prelude.graph, sources | contents).items()
            }
            self.preludes.append(Run(prelude, sources | frozen))
            binding |= frozen
        yield replace(run, binding=binding)

    def _own_constants(self, routine: Routine, given: Mapping[Key, Tensor]) -> dict[Key, Key]:
        keys = {}
        for key, default in routine.graph.constants.items():
            x, new = given.get(key, default), Key("constant", (len(self.constants), routine.device))
            keys[key] = self._constant_keys.setdefault((id(x), routine.device), new)
            self.constants[keys[key]] = x
        return keys

    def _plan_spills(self, parts: Mapping[Pass, Actions]) -> None:
        """Give each off-chip stash a slot, with a row for each chunk that may be waiting."""
        location = self._work.layout.plan.activation_location
        for one, part in parts.items() if location.off_chip else ():
            for run in (action for action in part if isinstance(action, Run)):
                for own in run.routine.results:
                    key, spec = run.ref(own).key, Spec.of(value(run.routine.graph.outputs[own]))
                    if key.kind == "stash" and spec.numel >= location.min_elements_off_chip:
                        self._spilled[key] = depth = self._work.most_waiting(one.stage)
                        slot = Slot(spec.stacked(depth), run.routine.device, off_chip=True)
                        self._slots[Key("spill", key)] = slot

    def _with_drops(self, parts: Mapping[Pass, Actions]) -> dict[Pass, Actions]:
        """Drop each value after its last use, or once it has been spilled."""
        last: dict[Key, tuple[Pass, int]] = {}
        for one, part in parts.items():
            for place, action in enumerate(part):
                for key in (ref.key for ref in refs_in([action]) if self._is_value(ref.key)):
                    if key not in self._spilled or key not in last:
                        last[key] = (one, place)
        ending: dict[tuple[Pass, int], list[Key]] = {}
        for key, where in last.items():
            ending.setdefault(where, []).append(key)
        return {
            one: tuple(
                new
                for place, action in enumerate(part)
                for new in self._ending(action, ending.get((one, place), []))
            )
            for one, part in parts.items()
        }

    def _ending(self, action: Action, dead: list[Key]) -> Iterator[Action]:
        """``action``, and the end of the values that die with it."""

        def from_ring(ref: Ref) -> Ref:
            stays = ref.key not in self._spilled or ref.key in dead
            return ref if stays else ref._replace(key=Key("spill", ref.key))

        action = rebound(action, from_ring) if self._spilled else action
        left = dict.fromkeys(dead)
        if isinstance(action, Run):
            read = {action.ref(key).key: key for key in action.routine.arguments}
            action = replace(action, consumes=tuple(read[key] for key in left if key in read))
            left = {key: None for key in left if key not in read}
        yield action
        for key in filter(self._spilled.__contains__, left):
            yield Copy(Ref(key), Ref(Key("spill", key)), self._spread)
        yield from [Drop(tuple(map(Ref, left)))] if left else []

    def _crossings(
        self, parts: Mapping[Pass, Actions], one: Pass, chunk: Index
    ) -> Iterator[Action]:
        """Bring what other stages have made."""
        earlier = runs_in(parts[one._replace(backward=False)]) if one.backward else ()
        here = {ref.key for run in earlier for ref in run.refs(run.routine.results)}
        for run in runs_in(parts[one]):
            for ref in run.refs(run.routine.arguments):
                if ref.key.kind in ("cut", "cotangent") and ref.key not in here:
                    here.add(ref.key)
                    ref = self._at(Ref(ref.key), chunk)
                    yield Send(ref, ref, run.routine.device)
            here.update(ref.key for ref in run.refs(run.routine.results))

    def _row(self, chunk: Index) -> Index:
        """A chunk's number in the call."""
        return Index(chunk.offset, ((ROUND, self._chunks), *chunk.terms))

    def _at(self, ref: Ref, chunk: Index) -> Ref:
        if self._is_value(ref.key):
            return ref._replace(chunk=chunk) if self._work.overlap else ref
        life = self._slots[ref.key].life if ref.key in self._slots else None
        if ref.key.kind == "spill":
            row = chunk._replace(period=self._spilled[ref.key.name])
        elif life in (Life.CHUNK, Life.UPDATE):
            row = self._row(chunk) if life is Life.CHUNK else Index(0, ((ROUND, 1),))
        else:
            return ref
        return ref._replace(rows=(row, *ref.rows))

    def _placed(self, part: Actions, role: Role, chunk: Index) -> Actions:
        number = Index(0, ((ROUND, 1),)) if role.work == "update" else self._row(chunk)
        actions = tuple(rebound(action, lambda ref: self._at(ref, chunk)) for action in part)
        return self._staged(actions, role, number)

    def _staged(self, actions: Actions, role: Role, number: Index) -> Actions:
        """Slots that are off chip, or that belong to another device, visit the routine's."""
        names = (Key("staged", n) for n in itertools.count())

        def with_journeys(run: Action) -> Iterator[Action]:
            if not isinstance(run, Run):
                yield run
                yield from self._evicting([run.target] if isinstance(run, Copy) else [])
                return
            routine, device = run.routine, run.routine.device
            homes = {key: run.ref(key) for key in routine.arguments}
            visitors = {
                key: Ref(next(names))
                for key, ref in homes.items()
                if (slot := self._slots.get(ref.key))
                and (slot.device != device or (slot.off_chip and device.type != "cpu"))
            }
            yield from (Send(homes[key], ref, device) for key, ref in visitors.items())
            yield replace(run, binding={**run.binding, **visitors}, role=role, number=number)
            for key in filter(visitors.__contains__, routine.writes):
                yield Copy(visitors[key], homes[key], self._spread)
            yield from [Drop(tuple(visitors.values()))] if visitors else []
            yield from self._evicting(list(homes.values()))

        return rewritten(actions, with_journeys)

    def _evicting(self, refs: list[Ref]) -> list[Action]:
        mapped = [Ref(r.key) for r in refs if (slot := self._slots.get(r.key)) and slot.mapped]
        return [Evict(tuple(mapped))] if mapped else []
