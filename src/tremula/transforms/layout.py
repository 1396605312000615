"""Every tensor that outlives a routine: its shape, its type and where it lives."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from tremula import optim
from tremula.errors import PlanError
from tremula.graph import Key, Spec, at_least_float, descendants, is_view
from tremula.optim.sgd import accumulates_into_velocity
from tremula.plan import Gradients, Group, Grouping, Keep, Location, Plan, PyTorch
from tremula.program import RANDOM, Program
from tremula.transforms.coefficients import PER_STEP, STEADY, Coefficients
from tremula.transforms.cut import Segment
from tremula.transforms.lanes import Lanes
from tremula.transforms.parts import Part

PROGRESS = Key("progress")
"""For a running mean: 1 / n in the n-th chunk of an update."""
CHUNK_ROUNDING, UPDATE_ROUNDING = Key("rounding", "chunk"), Key("rounding", "update")
"""Seeds for stochastic rounding. All replicas get the same, or their weights would part."""
DYNAMIC_SCALE = Key("dynamic scale")
"""Automatic loss scaling: the factor on the loss scale, and the updates since it changed."""
GRADIENT_NORM = Key("gradient norm")
"""Before clipping, in a call's last update."""


class Life(enum.Enum):
    STORED = enum.auto()
    """Kept between calls."""
    CALL = enum.auto()
    """One tensor for each call."""
    CHUNK = enum.auto()
    """One row for each chunk of a call. A chunk is the micro-batches that run together."""
    UPDATE = enum.auto()
    """One row for each weight update of a call."""


@dataclass(frozen=True)
class Slot:
    spec: Spec
    device: torch.device
    life: Life = Life.STORED
    off_chip: bool = False
    part: Part | None = None
    """Set when this rank stores only some of the tensor."""
    per_replica: bool = False
    """The first axis is this rank's replicas."""
    written: bool = field(default=True, compare=False)
    """Whether a call may change it."""

    @property
    def whole(self) -> Spec | None:
        return self.part.whole if self.part else None

    @property
    def sharded(self) -> bool:
        return self.part is not None and self.part.sharded

    @property
    def host_shape(self) -> tuple[int, ...]:
        """The shape in which the host reads and writes it."""
        return self.spec.shape[1:] if self.per_replica else (self.whole or self.spec).shape

    @property
    def mapped(self) -> bool:
        """Whether its memory is a file's."""
        return self.off_chip and self.device.type == "cpu"


@dataclass(frozen=True)
class Given:
    """What a State that other executables, or the user, also use has already settled."""

    strides: Mapping[str, tuple[int, ...] | None] = field(default_factory=dict)
    changing: frozenset[Key] = frozenset()
    """The weights that may change between calls without notice."""


class Layout:
    def __init__(
        self,
        program: Program,
        plan: Plan,
        segments: Sequence[Segment],
        devices: Sequence[torch.device],
        width: int,
        given: Given,
    ) -> None:
        self.given = given
        self.program, self.plan, self.segments = program, plan, segments
        self.devices = [devices[segment.ipu] for segment in segments]
        self.lanes = Lanes(width, plan.replicas, plan.processes, plan.process_index)
        self.slots: dict[Key, Slot] = {}
        self.whole: dict[str, Spec] = {}
        """Each state tensor as this rank computes with it: not sharded, but only its groups."""
        self.parts: dict[str, Part] = {}
        """What this rank updates of each."""
        self.group_index: dict[str, int] = {}
        self.accumulators: dict[str, list[Key]] = {}
        self.coefficients: Coefficients | None = None
        self._add_streams()
        for name in program.state:
            self._add_state(name)

    def home(self, key: Key) -> torch.device:
        """The device of the first segment that uses ``key``."""
        for segment, device in zip(self.segments, self.devices, strict=True):
            if key in segment.graph.inputs or key in segment.graph.outputs:
                return device
        return self.devices[0]

    def group(self, name: str) -> Group:
        assert self.plan.optimizer is not None
        return self.plan.optimizer.groups[self.group_index[name]]

    def unchanging(self) -> set[Key]:
        """The weights in memory that only the host ever writes."""
        changing = {*self.program.written, *self.program.trainable}
        keys = (Key("state", name) for name in self.program.state if name not in changing)
        return {key for key in keys if not self.slots[key].off_chip} - self.given.changing

    def add(self, key: Key, spec: Spec, life: Life = Life.STORED) -> None:
        self.slots[key] = Slot(spec, self.home(key), life)

    def _add_streams(self) -> None:
        width, replicas = self.lanes.width, self.lanes.replicas
        for index, spec in enumerate(self.program.inputs):
            shape = (width, self.plan.input_grouping(index).count(replicas), *spec.shape)
            self.add(Key("input", index), Spec(shape, spec.dtype), Life.CHUNK)
        for index, spec in enumerate(self.program.outputs):
            key, keep = Key("output", index), self.plan.output_mode(index).keep
            if keep is Keep.ALL:
                self.add(key, Spec((width, replicas, *spec.shape), spec.dtype), Life.CHUNK)
            else:
                dtype = at_least_float(spec.dtype) if keep is Keep.SUM else spec.dtype
                self.add(key, Spec((replicas, *spec.shape), dtype), Life.CALL)
        self.add(RANDOM, Spec((width, replicas), torch.int64), Life.CHUNK)
        for key in self.program.graph.outputs:
            if key.kind == "check":
                self.add(key, Spec((), torch.int64))

    def _add_state(self, name: str) -> None:
        program, plan, key = self.program, self.plan, Key("state", name)
        spec = program.state[name]
        if name in program.groups:
            if name in program.written and program.groups[name].size > 1:
                raise PlanError(
                    f"{name} has a value for each group of replicas, so forward() cannot change "
                    "it. Keep the changing value in a buffer, which each replica has its own of."
                )
            groups = program.groups[name].count(plan.total_replicas)
            spec = Spec((groups, *spec.shape), spec.dtype)
        elif name in self.given.strides:
            spec = replace(spec, strides=self.given.strides[name])
        elif self._is_image_kernel(key):
            strides = torch.empty(spec.shape, device="meta", memory_format=torch.channels_last)
            spec = replace(spec, strides=Spec.of(strides).strides)
        place = plan.replicas, plan.processes, plan.process_index
        self.parts[name] = Part(spec, program.groups.get(name), *place)
        self.whole[name] = self.parts[name].held
        if name in program.written and name not in (*program.trainable, *program.groups):
            shape = (self.lanes.replicas, *spec.shape)
            self.slots[key] = Slot(Spec(shape, spec.dtype), self.home(key), per_replica=True)
            return
        location = plan.weight_location
        slot = self._placed(name, spec.dtype, location, self._part(name, location))
        self.slots[key] = replace(
            slot, written=name in program.trainable or name in program.written
        )

    def _is_image_kernel(self, key: Key) -> bool:
        """Whether a weight is only ever a 2-D convolution's, which wants its channels last."""
        node = self.program.graph.inputs.get(key)
        if node is None or len(self.program.state[key.name].shape) != 4:
            return False
        users = {u for view in descendants([node], is_view) for u in view.users if not is_view(u)}
        return all(user.target is torch.ops.aten.convolution.default for user in users)

    def _part(self, name: str, location: Location) -> Part:
        """Replicas in one rank share one copy of the state, so only ranks shard it."""
        location, part = location.of(name), replace(self.parts[name], shards=Grouping())
        large = self.program.state[name].numel >= max(location.min_elements_sharded, 1)
        shards = location.sharded and large and name not in self.program.written
        return part.sharded_over(location.domain) if shards else part

    def _placed(self, name: str, dtype: torch.dtype | None, location: Location, part: Part) -> Slot:
        location = location.of(name)
        part = replace(part, whole=replace(part.whole, dtype=dtype or part.whole.dtype))
        return Slot(
            part.stored,
            self.home(Key("state", name)),
            off_chip=location.off_chip and part.whole.numel >= location.min_elements_off_chip,
            part=part if part.pieces > 1 else None,
        )

    def add_optimizer(self, coefficients: Coefficients) -> None:
        plan, optimizer = self.plan, self.plan.optimizer
        assert optimizer is not None
        self.coefficients = coefficients
        self.add(STEADY, Spec((coefficients.sizes[STEADY],), torch.float32))
        self.add(PER_STEP, Spec((coefficients.sizes[PER_STEP],), torch.float32), Life.UPDATE)
        self.add(PROGRESS, Spec((), torch.float32), Life.CHUNK)
        self.add(CHUNK_ROUNDING, Spec((2,), torch.int32), Life.CHUNK)
        self.add(UPDATE_ROUNDING, Spec((2,), torch.int32), Life.UPDATE)
        if optimizer.automatic_loss_scaling:
            self.add(DYNAMIC_SCALE, Spec((2,), torch.float32))
        if isinstance(optimizer.rule, PyTorch) and optimizer.clips:
            self.add(GRADIENT_NORM, Spec((), torch.float32), Life.CALL)
        members = {name: i for i, group in enumerate(optimizer.groups) for name in group.weights}
        locations = (plan.weight_location, plan.optimizer_location, plan.accumulator_location)
        for name in self.program.trainable:
            if name not in members:
                raise PlanError(f"The weight {name} is in none of the optimiser's groups.")
            self.group_index[name] = members[name]
            if isinstance(optimizer.rule, Gradients):
                home = self.home(Key("state", name))
                self.slots[Key("gradient", name)] = Slot(self.whole[name], home, Life.CALL)
            elif shards := {part for at in locations if (part := self._part(name, at)).sharded}:
                if len(shards) > 1:
                    raise PlanError(
                        f"{name}, its optimiser state and its accumulator are sharded over "
                        "different replicas. Give them all the same sharding domain."
                    )
                self.parts[name] = shards.pop()
            slots = optim.implementation(optimizer.rule).slots(optimizer.rule, self.group(name))
            for slot, kind in slots.items():
                self.slots[Key("optimizer", (name, slot))] = self._placed(
                    name, kind.dtype, plan.optimizer_location, self.parts[name]
                )

    def add_accumulators(self) -> None:
        """One for each weight in each stage that uses it: stages run at their own pace."""
        plan, optimizer = self.plan, self.plan.optimizer
        assert optimizer is not None
        # Gradients can go straight to a velocity only if nothing is done to their sum first.
        direct = plan.processes == 1 and not optimizer.automatic_loss_scaling
        for name in self.program.trainable:
            self.accumulators[name] = []
            if direct and accumulates_into_velocity(optimizer.rule, self.group(name)):
                continue
            location, dtype = plan.accumulator_location, optimizer.accumulator_dtype
            if plan.accumulation == 1:  # The gradient only waits here, so do not round it.
                dtype = at_least_float(self.whole[name].dtype)
                if (waits := plan.optimizer_location.of(name)).off_chip:  # For the optimiser.
                    own = location.of(name)
                    location = replace(waits, sharded=own.sharded, domain=own.domain)
            slot = self._placed(name, dtype, location, self._part(name, location))
            for segment, device in zip(self.segments, self.devices, strict=True):
                key = Key("accumulator", (name, segment.stage))
                if Key("state", name) in segment.differentiated and key not in self.slots:
                    self.slots[key] = replace(slot, device=device)
                    self.accumulators[name].append(key)
