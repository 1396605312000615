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
from tremula.transforms.layout import Life, Slot
from tremula.transforms.routine import Routine
from tremula.transforms.schedule import runs_in
from tremula.transforms.step import Step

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
    rounds, chunks = step.rounds_and_chunks
    sizes: Counter[Use] = Counter()
    for key, slot in step.layout.slots.items():
        if use := _use(step, key, slot):
            sizes[use] += slot.spec.nbytes * (rounds * chunks if slot.life is Life.CHUNK else 1)
    for number, stage in enumerate(step.stages):
        for run in runs_in(stage.forward):
            for own in run.routine.results:
                if (key := run.ref(own).key).kind == "stash":
                    place = _place(run.routine.device, Key("spill", key) in step.layout.slots)
                    size = Spec.of(value(run.routine.graph.outputs[own])).nbytes
                    use = Use("Stashed activations, at most", place)
                    sizes[use] += size * step.most_waiting(number)
    for key in {ref.key for run in step.preludes for ref in run.refs(run.routine.results)}:
        _, spec = key.name
        sizes[Use("Made once from frozen weights", "cpu")] += spec.nbytes
    for routine in step.routines:
        use = Use("Temporaries, estimated peak", str(routine.device))
        sizes[use] = max(sizes[use], _temporaries(routine))
    return sizes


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
