"""Plan: how to run a Program. Frozen and hashable, and free of any SDK's spelling."""

import enum
import math
import os
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from tremula.errors import PlanError


def _require_positive(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        if value is not None and (type(value) is not int or value < 1):
            raise PlanError(f"{name} must be a positive integer, not {value!r}.")


class Keep(enum.Enum):
    """Which micro-batches' values of an output a call returns."""

    ALL = enum.auto()
    FINAL = enum.auto()
    SUM = enum.auto()


@dataclass(frozen=True)
class Output:
    keep: Keep = Keep.ALL
    period: int = 1
    """With ``Keep.ALL``, only every ``period``-th iteration is returned."""

    def __post_init__(self) -> None:
        _require_positive(self, "period")


class Reduction(enum.Enum):
    """How the gradients of micro-batches and replicas combine."""

    SUM = enum.auto()
    MEAN = enum.auto()
    RUNNING_MEAN = enum.auto()
    """A mean that is divided as it accumulates, so a half accumulator cannot overflow."""


class Strategy(enum.Enum):
    PIPELINED = enum.auto()
    """Stages work on different micro-batches at once."""
    SHARDED = enum.auto()
    """One micro-batch at a time passes through the stages."""
    PHASED = enum.auto()
    """Like sharded, but the graph is cut by phase, and off-chip weights stream in by phase."""


@dataclass(frozen=True)
class Grouping:
    """Replicas in groups of ``size``, whose members lie ``stride`` apart."""

    size: int = 1
    stride: int = 1

    def __post_init__(self) -> None:
        _require_positive(self, "size", "stride")

    def group_of(self, replica: int) -> int:
        return replica // (self.size * self.stride) * self.stride + replica % self.stride

    def members(self, replica: int) -> range:
        """The replicas in ``replica``'s group."""
        span = self.size * self.stride
        first = replica // span * span + replica % self.stride
        return range(first, first + span, self.stride)

    def across(self, each: int) -> "Grouping":
        """The grouping of holders of ``each`` consecutive replicas that keeps our groups whole."""
        if self.size == 1:
            return Grouping()
        if self.stride % each == 0:
            return Grouping(self.size, self.stride // each)
        return Grouping(math.lcm(self.size * self.stride, each) // each)

    def groups_at(self, holder: int, each: int) -> range:
        """The groups that a holder of ``each`` replicas shares with the others of ``across``."""
        holders = self.across(each).members(holder)
        first, last = holders[0] * each, (holders[-1] + 1) * each - 1
        return range(self.group_of(first), self.group_of(last) + 1)

    def count(self, replicas: int) -> int:
        """The number of groups that ``replicas`` replicas make."""
        if replicas % (self.size * self.stride):
            raise PlanError(
                f"{replicas} replicas cannot form groups of {self.size} with stride "
                f"{self.stride}. Choose a group size that divides the number of replicas."
            )
        return replicas // self.size


@dataclass(frozen=True)
class Location:
    """Where one kind of tensor lives. Tensors below the thresholds stay whole and on chip."""

    off_chip: bool = False
    sharded: bool = False
    min_elements_off_chip: int = 2
    min_elements_sharded: int = 8192
    exceptions: tuple[tuple[str, "Location"], ...] = ()
    """The weights whose tensors of this kind have a location of their own."""
    domain: Grouping | None = None
    """The replicas that divide a sharded tensor among them. None: all that share its value."""

    def of(self, weight: str) -> "Location":
        return dict(self.exceptions).get(weight, self)


@dataclass(frozen=True)
class SGD:
    """Hyper-parameters: lr, momentum, dampening, weight_decay, velocity_scaling.

    State: ``velocity``, unless momentum is always zero.
    """

    combined: bool = False
    """Gradients accumulate straight into the velocity, which has the weight's type."""
    velocity_dtype: torch.dtype | None = torch.float32


@dataclass(frozen=True)
class Adam:
    """Hyper-parameters: lr, beta1, beta2, eps, weight_decay, and max_weight_norm for LAMB.

    State: ``mean`` and ``square``. A type of None means the weight's own.
    """

    variant: Literal["adam", "lamb", "adamax"] = "adam"
    bias_correction: bool = True
    decoupled_decay: bool = True
    mean_dtype: torch.dtype | None = torch.float32
    square_dtype: torch.dtype | None = torch.float32
    scaled_state: bool = False
    """The state keeps the loss scale, so that small gradients survive in half precision."""


@dataclass(frozen=True)
class Adaptive:
    """Hyper-parameters: lr, alpha, momentum, eps, weight_decay.

    State: ``square``; ``average`` (centred RMSprop's mean gradient, or AdaDelta's mean
    squared step); and ``velocity``, unless momentum is always zero.
    """

    variant: Literal["rmsprop", "centered", "adagrad", "adadelta"] = "rmsprop"
    tensorflow: bool = False
    decoupled_decay: bool = False
    square_dtype: torch.dtype | None = torch.float32
    average_dtype: torch.dtype | None = torch.float32
    velocity_dtype: torch.dtype | None = torch.float32


@dataclass(frozen=True)
class PyTorch:
    """A class of ``torch.optim``, with its own hyper-parameters, formulas and names of state."""

    name: str


@dataclass(frozen=True)
class Gradients:
    """No update: a call returns the weights' gradients."""


Rule = SGD | Adam | Adaptive | PyTorch | Gradients


@dataclass(frozen=True)
class Group:
    """Weights that share hyper-parameters. The values are run-time data, not in the Plan."""

    weights: tuple[str, ...]
    always_zero: frozenset[str] = frozenset()
    """Of ``momentum`` and ``weight_decay``, those whose terms and state can be left out."""
    nesterov: bool = False
    switches: frozenset[str] = frozenset()
    """For a ``PyTorch`` rule: the options that are on, such as ``amsgrad``."""


@dataclass(frozen=True)
class Clip:
    """Scale by ``min(1, limit / (norm + eps))``, with one norm over ``weights`` (None: all)."""

    limit: float
    weights: tuple[str, ...] | None = None
    eps: float = 0.0


@dataclass(frozen=True)
class Headroom:
    """Every ``period`` updates, halve the loss scale if more than ``share`` of the elements of
    the weights' scaled gradients are above ``edge``, and double it if not."""

    edge: float
    share: float
    period: int = 1

    def __post_init__(self) -> None:
        _require_positive(self, "period")


@dataclass(frozen=True)
class Optimizer:
    rule: Rule
    groups: tuple[Group, ...]
    """Every trainable weight is in exactly one. A group may be empty."""
    clips: tuple[Clip, ...] = ()
    accumulator_dtype: torch.dtype | None = torch.float32
    automatic_loss_scaling: bool = False
    """Skip an update whose gradients overflow and halve the scale; raise it when all is well."""
    headroom: Headroom | None = None
    """With automatic loss scaling: when all is well. None: after a long run without overflow."""


BACKENDS = ("auto", "direct", "inductor")


def _from_environment(name: str, default: Any, number: bool = False) -> Any:
    def read() -> Any:
        text = os.environ.get(name, "").strip()
        if not text or not number:
            return text or default
        if not text.isdecimal():
            raise PlanError(f"{name} must be a whole number, not {text!r}. Correct or unset it.")
        return int(text)

    return field(default_factory=read)


@dataclass(frozen=True)
class Tuning:
    """Tremula's own settings. They change speed, memory and rounding, but not the meaning."""

    backend: str = _from_environment("TREMULA_BACKEND", "auto")
    max_fusion: int | None = _from_environment("TREMULA_MAX_FUSION", None, number=True)
    """The most micro-batches to run as one computation. 1 turns fusion off."""
    fusion_budget_mb: int = _from_environment("TREMULA_FUSION_BUDGET_MB", 2048, number=True)
    """The activation memory that fused micro-batches may take together."""
    merge_stages: bool = _from_environment("TREMULA_MERGE_STAGES", True, number=True)
    """Run stages as one graph when they all share a real device."""
    cache_dir: str | None = _from_environment("TREMULA_CACHE_DIR", None)
    show_progress: bool = True
    kernels: bool = _from_environment("TREMULA_KERNELS", True, number=True)
    """Use Tremula's own kernels. Without them, all arithmetic is PyTorch's."""

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise PlanError(
                f"The back end must be one of {', '.join(BACKENDS)}, not {self.backend!r}."
            )
        _require_positive(self, "max_fusion", "fusion_budget_mb")
        if self.merge_stages not in (False, True):
            raise PlanError(f"Merging stages is on (1) or off (0), not {self.merge_stages!r}.")
        if self.kernels not in (False, True):
            raise PlanError(f"Tremula's kernels are on (1) or off (0), not {self.kernels!r}.")


@dataclass(frozen=True)
class Plan:
    iterations: int = 1
    accumulation: int = 1
    replicas: int = 1
    """Replicas in this process."""
    processes: int = 1
    """Processes that train together. Process p holds replicas ``p * replicas`` onwards."""
    process_index: int = 0
    input_groups: tuple[Grouping, ...] = ()
    """For each input, which of this process's replicas share its data. Empty: none do."""
    outputs: tuple[Output, ...] = ()
    """One for each of the Program's outputs. Empty: keep everything."""
    optimizer: Optimizer | None = None
    """None for inference."""
    reduction: Reduction = Reduction.MEAN
    strategy: Strategy = Strategy.PIPELINED
    recompute: bool = False
    """Recompute activations automatically, besides where the Program asks for it."""
    stochastic_rounding: bool = False
    check_floats: bool = False
    """Raise when an operator makes NaN or infinity out of finite operands."""
    broadcast_buffers: bool = False
    """After each call, every replica takes the first replica's buffers."""
    weight_location: Location = Location()
    optimizer_location: Location = Location()
    accumulator_location: Location = Location()
    activation_location: Location = Location()
    tuning: Tuning = field(default_factory=Tuning)

    def __post_init__(self) -> None:
        _require_positive(self, "iterations", "accumulation", "replicas", "processes")
        if not 0 <= self.process_index < self.processes:
            raise PlanError(
                f"Process {self.process_index} is not one of {self.processes} processes, "
                "which are numbered from 0."
            )
        for output in self.outputs:
            if self.iterations % output.period:
                raise PlanError(
                    f"An output's return period ({output.period}) must divide the number of "
                    f"device iterations ({self.iterations})."
                )

    @property
    def total_replicas(self) -> int:
        return self.replicas * self.processes

    @property
    def micro_batches(self) -> int:
        """How many micro-batches each replica sees in one call."""
        return self.iterations * self.accumulation

    def input_grouping(self, index: int) -> Grouping:
        return self.input_groups[index] if self.input_groups else Grouping()

    def groups_of_input(self, index: int) -> list[int]:
        """For each of this process's replicas, which group's data it reads."""
        return [*map(self.input_grouping(index).group_of, range(self.replicas))]

    def output_mode(self, index: int) -> Output:
        return self.outputs[index] if self.outputs else Output()
