"""Memory by kind, counted from the compiled step's tensors."""

import operator
import resource
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from tremula.backends.module import base_of
from tremula.graph import Key, Spec, new_bytes, value
from tremula.runtime import schedule
from tremula.runtime.runner import rounds_and_chunks
from tremula.transforms.driver import Step
from tremula.transforms.layout import Life, Slot
from tremula.transforms.routine import Routine

_KINDS = {
    "optimizer": "Optimiser state",
    "accumulator": "Gradient accumulators",
    "input": "A call's inputs",
    "output": "A call's outputs",
}


class Use(NamedTuple):
    kind: str
    place: str


class StoredTensor(NamedTuple):
    name: str
    use: Use
    spec: Spec


def _place(device: torch.device, off_chip: bool) -> str:
    if not off_chip:
        return str(device)
    return "off chip (mapped file)" if device.type == "cpu" else "off chip (pinned host memory)"


def _use(step: Step, key: Key, slot: Slot) -> Use | None:
    kind = _KINDS.get(key.kind)
    if key.kind == "state":
        kind = "Weights" if key.name in step.layout.program.parameters else "Buffers"
    place = _place(slot.device, slot.off_chip) + (", this process's shard" if slot.whole else "")
    return Use(kind, place) if kind else None


def stored_tensors(step: Step) -> Iterator[StoredTensor]:
    for key, slot in step.layout.slots.items():
        if slot.life is Life.STORED and (use := _use(step, key, slot)):
            name = key.name if key.kind == "state" else key.name[0]
            detail = f" ({key.name[1]})" if key.kind == "optimizer" else ""
            yield StoredTensor(f"{name}{detail}", use, slot.spec)


def by_kind(step: Step) -> Counter[Use]:
    """In bytes."""
    rounds, chunks = rounds_and_chunks(step)
    sizes: Counter[Use] = Counter()
    for key, slot in step.layout.slots.items():
        if use := _use(step, key, slot):
            sizes[use] += slot.spec.nbytes * (rounds * chunks if slot.life is Life.CHUNK else 1)
    location = step.layout.plan.activation_location
    for stage, waiting in zip(step.stages, _most_waiting(step, chunks), strict=True):
        for routine in stage.forward:
            for key in routine.results:
                if key.kind == "stash":
                    spec = Spec.of(value(routine.graph.outputs[key]))
                    off_chip = location.off_chip and spec.numel >= location.min_elements_off_chip
                    use = Use("Stashed activations, at most", _place(routine.device, off_chip))
                    sizes[use] += spec.nbytes * waiting
    for routine in step.routines:
        for key in routine.prelude.results if routine.prelude else ():
            use = Use("Made once from frozen weights", str(routine.device))
            sizes[use] += routine.arguments[key].nbytes
        use = Use("Temporaries, estimated peak", str(routine.device))
        sizes[use] = max(sizes[use], _temporaries(routine))
    return sizes


def ticks(step: Step, chunks: int) -> Iterator[schedule.Tick]:
    order = schedule.pipelined if step.overlap else schedule.sequential
    return order(len(step.stages), chunks, step.layout.plan.optimizer is not None)


def _most_waiting(step: Step, chunks: int) -> list[int]:
    """For each stage, the most chunks that are between their forward and backward passes."""
    waiting, most = [0] * len(step.stages), [0] * len(step.stages)
    for tick in ticks(step, min(chunks, 2 * len(step.stages))):
        for action in tick:
            waiting[action.stage] += -1 if action.backward else 1
            most[action.stage] = max(most[action.stage], waiting[action.stage])
    return most


def _temporaries(routine: Routine) -> int:
    """The most that is live at once, if no operator shares or reuses another's memory."""
    nodes = routine.graph.nodes
    last_use = {base_of(operand): node for node in nodes for operand in node.all_input_nodes}
    freed: Counter = Counter()
    for node in filter(new_bytes, nodes):
        parts = [node, *(user for user in node.users if user.target is operator.getitem)]
        freed[max(last_use.get(part, node) for part in parts)] += new_bytes(node)
    live = peak = 0
    for node in nodes:
        live += new_bytes(node)
        peak = max(peak, live)
        live -= freed[node]
    return peak


def measured_peaks(step: Step) -> dict[str, int]:
    """What the system has seen the whole process take."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"host memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    for device in step.layout.devices:
        if device.type == "cuda":
            peaks[str(device)] = torch.cuda.max_memory_allocated(device)
    return peaks
