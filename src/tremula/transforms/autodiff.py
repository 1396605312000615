"""Traces one segment's forward and backward pass over a chunk of micro-batches."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tremula.graph import Key, Spec, at_least_float, value
from tremula.plan import Keep
from tremula.program import LOSS, RANDOM
from tremula.transforms.calls import Passes, differentiate, laid_out_as
from tremula.transforms.coefficients import STEADY
from tremula.transforms.fuse import catch_up
from tremula.transforms.lanes import Laned, Value, like, unwrap
from tremula.transforms.layout import DYNAMIC_SCALE
from tremula.transforms.lower import Lowering
from tremula.transforms.recompute import Origin
from tremula.transforms.repeats import FEWEST_COPIES
from tremula.transforms.routine import Builder


@dataclass(frozen=True)
class Crossing:
    """A value that one segment passes to later ones."""

    spec: Spec
    laned: bool


class SegmentPass:
    """Call ``forward`` and then, for training, ``backward``, with the builder's tracer active."""

    def __init__(
        self,
        builder: Builder,
        index: int,
        slopes: Mapping[str, float],
        crossings: dict[Key, Crossing],
        traced: dict[Hashable, Passes],
    ) -> None:
        self._builder, self._index, self._slopes = builder, index, slopes
        self._crossings = crossings
        self._layout = layout = builder.layout
        self._lanes, self._segment = layout.lanes, layout.segments[index]
        self._lowering = Lowering(
            layout.program, layout.lanes, builder.tracer, builder.chooser, self._random, traced
        )
        self._state: dict[str, Tensor] = {}
        self._leaves: dict[Key, Tensor] = {}
        self._results: dict[Key, Value] = {}

    def forward(self) -> None:
        graph = self._segment.graph
        names = [key.name for key in graph.inputs if key.kind == "state"]
        with self._builder.tracer.noting(Origin.FORWARD):
            self._state = self._builder.whole_state(names)
            has_peers = len(self._layout.segments) >= FEWEST_COPIES
            self._results = self._lowering.run(
                graph, self._load, self._segment.differentiated, has_peers
            )
        for key, result in self._results.items():
            if key != LOSS:
                self._store(key, like(result, unwrap(result).detach()))

    def backward(self) -> dict[str, Tensor]:
        """Returns the weights' gradients: scaled, and summed over the lanes."""
        lanes, builder = self._lanes, self._builder
        # In native half precision, a sum over the lanes could overflow where no lane would.
        half = any(spec.dtype == torch.float16 for spec in self._layout.program.state.values())
        shrink = lanes.count if half and builder.tracer.device.type != "cpu" else 1
        seeds = [pair for key in self._results for pair in self._seeds(key, shrink)]
        seeds = [(x, seed) for x, seed in seeds if x.requires_grad]
        watched = {Key("watch", n): unwrap(x) for n, x in self._lowering.watched.items()}
        leaves = self._leaves | watched
        found: tuple[Tensor | None, ...] = (None,) * len(leaves)
        if seeds and leaves:
            outputs, cotangents = zip(*seeds, strict=True)
            with builder.tracer.noting(Origin.BACKWARD):
                found = differentiate(outputs, [*leaves.values()], cotangents)
        gradients = {}
        with torch.no_grad():
            for (key, leaf), gradient in zip(leaves.items(), found, strict=True):
                gradient = torch.zeros_like(leaf) if gradient is None else gradient
                if key.kind == "cut":
                    cotangent = Key("cotangent", (key.name, self._index))
                    builder.outputs[cotangent] = laid_out_as(Spec.of(leaf), gradient)
                    continue
                gradient = self._undo_extra_scale(gradient, shrink)
                if key.kind == "state":
                    gradients[key.name] = gradient
                for index, number in self._layout.program.gradient_outputs.items():
                    if key == Key("watch", number):
                        self._store_output(index, like(self._lowering.watched[number], gradient))
        return gradients

    def _seeds(self, key: Key, shrink: int) -> list[tuple[Tensor, Tensor]]:
        """An output, with each gradient that comes back to it."""
        builder, result = self._builder, self._results[key]
        if key == LOSS:
            scale = builder.load(STEADY)[0]
            if DYNAMIC_SCALE in self._layout.slots:
                scale = scale * builder.load(DYNAMIC_SCALE)[0]
            loss = self._lanes.spread(result)
            scale = scale / shrink if shrink > 1 else scale
            return [(loss, scale.to(loss.dtype).expand(loss.shape))]
        if key.kind != "cut":
            return []
        spec = self._crossings[key].spec
        return [
            (unwrap(result), builder.tracer.input(Key("cotangent", (key.name, index)), spec))
            for index, segment in enumerate(self._layout.segments)
            if index > self._index and key in segment.differentiated
        ]

    def _undo_extra_scale(self, gradient: Tensor, shrink: int) -> Tensor:
        gradient = gradient.to(at_least_float(gradient.dtype))
        if DYNAMIC_SCALE in self._layout.slots:
            gradient = gradient / self._builder.load(DYNAMIC_SCALE)[0]
        return gradient * shrink if shrink > 1 else gradient

    def _random(self) -> Value:
        return self._lanes.from_grid(self._builder.load(RANDOM))

    def _load(self, key: Key) -> Value:
        lanes, program = self._lanes, self._layout.program
        if key.kind == "cut":
            crossing = self._crossings[key]
            x = self._leaf(key, self._builder.tracer.input(key, crossing.spec))
            return Laned(x) if crossing.laned else x
        x = self._builder.load(key) if key.kind == "input" else self._state[key.name]
        if key.kind == "state" and key.name in self._slopes:
            return torch.zeros_like(x[0])  # Leaves the update's constant term.
        training = self._layout.plan.optimizer is not None
        if key in program.graph.outputs and (training or key.kind == "input"):
            with self._builder.tracer.noting(Origin.SNAPSHOT):
                x = x.clone()
        if key.kind == "input":
            return lanes.from_groups(x, self._layout.plan.groups_of_input(key.name))
        x = self._leaf(key, x)
        if key.name in program.groups:
            groups = map(program.groups[key.name].group_of, lanes.replica_ids)
            return lanes.from_groups(
                x[None], [*map(self._layout.parts[key.name].rows.index, groups)]
            )
        return lanes.from_grid(x[None]) if self._layout.slots[key].per_replica else x

    def _leaf(self, key: Key, x: Tensor) -> Tensor:
        if key not in self._segment.differentiated:
            return x
        x = x.to(value(self._segment.graph.inputs[key]).dtype)
        self._leaves[key] = x.detach().requires_grad_()
        return self._leaves[key]

    def _store(self, key: Key, result: Value) -> None:
        builder, lanes = self._builder, self._lanes
        if key.kind == "cut":
            # Compiled routines exchange tensors of their own, not views of what they were given.
            x = unwrap(result)
            builder.outputs[key] = laid_out_as(Spec.of(x), x)
            self._crossings[key] = Crossing(
                Spec.of(builder.outputs[key]), isinstance(result, Laned)
            )
        elif key.kind == "check":
            builder.store(key, torch.maximum(builder.load(key), lanes.spread(result).amax()))
        elif key.kind == "output":
            if key.name not in self._layout.program.gradient_outputs:
                self._store_output(key.name, result)
        elif key.kind == "input":
            groups = self._layout.plan.groups_of_input(key.name)
            grid = lanes.to_grid(result)
            first_members = [grid[:, groups.index(group)] for group in sorted(set(groups))]
            builder.store(key, torch.stack(first_members, 1))
        elif key.name in self._slopes:
            terms = lanes.to_grid(result)
            old = builder.load_wide(key)
            builder.store(key, catch_up(old, terms.to(old.dtype), self._slopes[key.name]))
        else:
            last = lanes.to_grid(result)[-1]
            own = self._layout.slots[key].per_replica or key.name in self._layout.program.groups
            builder.store(key, last if own else last[0])

    def _store_output(self, index: int, result: Value) -> None:
        key, keep = Key("output", index), self._layout.plan.output_mode(index).keep
        grid = self._lanes.to_grid(result)
        if keep is Keep.SUM:
            total = self._builder.load(key)
            self._builder.store(key, total + grid.sum(0, dtype=total.dtype))
        else:
            self._builder.store(key, grid if keep is Keep.ALL else grid[-1])
