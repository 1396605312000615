"""What the engine made of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tremula.runtime.backend_switch import BackendSwitch
from tremula.transforms.step import Step


@dataclass(frozen=True)
class Placement:
    """Where this process's first replica has one tensor, and how much of it."""

    device: str
    nbytes: int
    off_chip: bool
    sharded: bool


@dataclass(frozen=True)
class Summary:
    backend: str
    """``direct`` or ``inductor``: the one in use now."""
    fusion_width: int
    """How many micro-batches of each replica run as one computation."""
    fusion_reason: str
    """Why no more do."""
    stages: int
    """1 if the model's stages were merged."""
    overlapped: bool
    """Whether the stages work on different micro-batches at once."""
    segments: int
    recomputed_segments: int
    devices: tuple[str, ...]
    """The real device of each segment, for each set of replicas that has devices of its own."""
    kernels: Mapping[str, int]
    """The rows of the kernel registry that run, each with the number of places where it does."""
    compiling_gains: bool
    """Whether compiled code would be markedly faster. If not, ``auto`` stays direct."""
    compile_seconds: float
    weights: Mapping[str, Placement]
    """Weights and buffers, by name."""
    optimizer_state: Mapping[tuple[str, str], Placement]
    """By weight and kind of state."""
    accumulators: Mapping[tuple[str, int], Placement]
    """By weight and stage. Empty when gradients go straight to the optimiser."""
    schedule: str = field(default="", repr=False)
    """What one call does, in order."""

    def __str__(self) -> str:
        text = (
            f"{self.backend} back end on {', '.join(dict.fromkeys(self.devices))}; "
            f"fusion width {self.fusion_width} ({self.fusion_reason})"
        )
        if self.stages > 1:
            text += f"; {self.stages} {'pipelined' if self.overlapped else 'sequential'} stages"
        if self.recomputed_segments:
            text += f"; {self.recomputed_segments} of {self.segments} segments recomputed"
        return text


def summarise(steps: Sequence[Step], kernels: BackendSwitch) -> Summary:
    """``steps`` has one for each rank."""
    step = steps[0]
    segments = step.layout.segments

    def placements(kind: str) -> dict:
        return {
            key.name: Placement(str(slot.device), slot.spec.nbytes, slot.off_chip, slot.sharded)
            for key, slot in step.layout.slots.items()
            if key.kind == kind
        }

    return Summary(
        backend="inductor" if kernels.compiled else "direct",
        fusion_width=step.fusion.width,
        fusion_reason=step.fusion.reason,
        stages=len(step.stages),
        overlapped=step.overlap,
        segments=len(segments),
        recomputed_segments=sum(segment.recompute for segment in segments),
        devices=tuple(str(device) for each in steps for device in each.layout.devices),
        kernels=kernels.rows(),
        compiling_gains=kernels.gains,
        compile_seconds=kernels.compile_seconds,
        weights=placements("state"),
        optimizer_state=placements("optimizer"),
        accumulators=placements("accumulator"),
        schedule=str(step.schedule),
    )
