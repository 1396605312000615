"""Routine: one graph that a back end can run, and the builder that traces one."""

import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tremula._torch.functional import functionalize
from tremula._torch.tracing import Tracer, collector_paused
from tremula.cache import Cache, folder_for
from tremula.graph import Graph, Key, Spec, at_least_float, value
from tremula.kernels.choice import Chooser
from tremula.kernels.frozen import hoist
from tremula.kernels.rows import Stage
from tremula.ops import random_bits
from tremula.transforms import shard
from tremula.transforms.calls import Call, inlined
from tremula.transforms.layout import Layout


@dataclass(frozen=True, eq=False)
class Routine:
    """Outputs that name a slot are written to it in place. The rest go to later routines."""

    name: str
    graph: Graph
    device: torch.device
    arguments: Mapping[Key, Spec]
    """What it reads or writes, in the order in which it is passed."""
    writes: tuple[Key, ...]
    results: tuple[Key, ...]
    chooser: Chooser
    prelude: "Routine | None" = None
    """Runs when the host has written weights. Its results are among this routine's arguments."""

    @classmethod
    def of(cls, name: str, graph: Graph, chooser: Chooser, layout: Layout) -> "Routine":
        """With its kernels chosen and, on a CPU, the work on unchanging weights taken out."""
        unchanging = layout.unchanging()
        stages = (Stage.TYPES, Stage.ROUTINE, Stage.FUSION)
        graph = chooser.rewrite(inlined(graph), *stages, unchanging=unchanging)
        early, graph = hoist(graph, unchanging) if chooser.device.type == "cpu" else (None, graph)
        prelude = cls._of(f"{name}, once", early, chooser, layout) if early else None
        return replace(cls._of(name, graph, chooser, layout), prelude=prelude)

    @classmethod
    def _of(cls, name: str, graph: Graph, chooser: Chooser, layout: Layout) -> "Routine":
        writes = tuple(key for key in graph.outputs if key in layout.slots)
        arguments = {key: Spec.of(value(node)) for key, node in graph.inputs.items()}
        arguments |= {key: layout.slots[key].spec for key in writes}
        results = tuple(key for key in graph.outputs if key not in layout.slots)
        return cls(name, graph, chooser.device, arguments, writes, results, chooser)

    @cached_property
    def for_direct(self) -> "Routine":
        """With the rows that only the direct back end needs."""
        return self._with_rows(Stage.DIRECT)

    @cached_property
    def for_inductor(self) -> "Routine":
        return self._with_rows(Stage.COMPILED)

    @collector_paused()
    def _with_rows(self, stage: Stage) -> "Routine":
        chooser = replace(self.chooser, chosen=self.chooser.chosen.copy())
        return replace(self, graph=chooser.rewrite(self.graph, stage), chooser=chooser)


def chooser_for(layout: Layout, device: torch.device) -> Chooser:
    tuning = layout.plan.tuning
    return Chooser(
        device,
        Cache(folder_for(tuning)),
        tuning.kernels,
        compiled=tuning.backend == "inductor",
        trains=layout.plan.optimizer is not None,
    )


class Builder:
    """Lets traced code read and write slots."""

    def __init__(self, layout: Layout, device: torch.device, rounding: Key) -> None:
        self.layout, self.tracer = layout, Tracer(device)
        self.chooser = chooser_for(layout, device)
        self.outputs: dict[Key, Tensor] = {}
        self._rounding = rounding
        self._coefficients: dict[int, Mapping[str, Tensor]] = {}
        self._alike: dict[Hashable, Call] = {}

    def load(self, key: Key) -> Tensor:
        """A slot's value, which is what this routine wrote to it, if it has."""
        if key in self.outputs:
            return self.outputs[key]
        return self.tracer.input(key, self.layout.slots[key].spec)

    def load_wide(self, key: Key) -> Tensor:
        x = self.load(key)
        return x.to(at_least_float(x.dtype))

    def store(self, key: Key, x: Tensor) -> None:
        self.outputs[key] = x.detach().to(self.layout.slots[key].spec.dtype)

    def rounded(self, key: Key, x: Tensor) -> Tensor:
        """``x`` in the type of the slot ``key``, rounded stochastically if the Plan says so."""
        dtype, plan = self.layout.slots[key].spec.dtype, self.layout.plan
        if not plan.stochastic_rounding or (x.dtype, dtype) != (torch.float32, torch.float16):
            return x.to(dtype)
        # Ranks share their noise only if they round the same elements.
        part = self.layout.parts[_weight_of(key)]
        own = part.piece if part.pieces > 1 and x.shape == part.stored.shape else None
        stream = zlib.crc32(repr((key.kind, key.name, own)).encode())
        # As a constant, so that alike weights are rounded by one routine.
        first, seed = self.tracer.number(stream % 2**30, torch.int32), self.load(self._rounding)
        return random_bits.round_stochastically(
            x, (torch.addcmul(seed[0], first, seed[1]), seed[1])
        )

    def store_rounded(self, key: Key, x: Tensor) -> None:
        self.store(key, self.rounded(key, x))

    def whole_state(self, names: list[str]) -> dict[str, Tensor]:
        """State tensors, gathered from other ranks if they are sharded."""
        layout = self.layout
        state = {name: self.load(Key("state", name)) for name in names}
        shards = {n: x for n, x in state.items() if layout.slots[Key("state", n)].sharded}
        return state | shard.gather(shards, layout.parts)

    def coefficients(self, weight: str) -> Mapping[str, Tensor]:
        group = self.layout.group_index[weight]
        return self._coefficients.setdefault(group, _GroupCoefficients(self, group))

    def alike(
        self, weight: str, kind: Hashable, work: Callable[..., None], *operands: Tensor | None
    ) -> None:
        """``work(builder, *operands)`` loads and stores the slots of ``weight``, and no others.

        It is traced only for the first weight of each ``kind``, and called for the others.
        """
        given = {Key("operand", at): x for at, x in enumerate(operands) if x is not None}
        given |= {Key("coefficient", name): x for name, x in self.coefficients(weight).items()}
        specs = {key: Spec.of(x) for key, x in given.items()}
        if (signature := (kind, *specs.items())) not in self._alike:
            inner = Builder(self.layout, self.tracer.device, self._rounding)
            with inner.tracer.active(gradients=False):
                fakes = {key: inner.tracer.input(key, spec) for key, spec in specs.items()}
                scalars = {key.name: x for key, x in fakes.items() if key.kind == "coefficient"}
                inner._coefficients[self.layout.group_index[weight]] = scalars
                work(inner, *(fakes.get(Key("operand", at)) for at in range(len(operands))))
            self._alike[signature] = Call(inner.graph())
        call = self._alike[signature]

        def own(key: Key) -> Key:
            return Key(key.kind, (weight, *key.name[1:]) if isinstance(key.name, tuple) else weight)

        slots = (key for key in call.graph.inputs if key in self.layout.slots)
        found = call.on(given | {key: self.load(own(key)) for key in slots})
        self.outputs |= {own(key): x for key, x in found.items()}

    def graph(self) -> Graph:
        """Some of PyTorch's derivatives write in place through views, which pruning would lose."""
        return functionalize(self.tracer.finish(self.outputs, prune=False), self.tracer.device)


def _weight_of(key: Key) -> str:
    return key.name if key.kind == "state" else key.name[0]


class _GroupCoefficients(Mapping[str, Tensor]):
    """Scalars that enter the graph when they are first used."""

    def __init__(self, builder: Builder, group: int) -> None:
        assert builder.layout.coefficients is not None
        positions = builder.layout.coefficients.positions
        self._builder = builder
        self._positions = {name: at for (g, name), at in positions.items() if g == group}
        self._loaded: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._loaded:
            key, index = self._positions[name]
            self._loaded[name] = self._builder.load(key)[index]
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)
