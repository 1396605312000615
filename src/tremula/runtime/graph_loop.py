"""Device iterations on one GPU, as replays of a CUDA graph.

A graph works on fixed addresses, so a call passes through it in blocks of rounds. While the GPU
replays one block, the next block's inputs are uploaded on a stream of their own.
"""

import ctypes
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from tremula._torch import cuda
from tremula.graph import Key, namespace_of
from tremula.runtime.interrupts import DeferredInterrupt
from tremula.transforms.layout import Life
from tremula.transforms.schedule import If, walk
from tremula.transforms.step import Step

_ENOUGH_OPERATORS = 8_000
"""In one graph, to hide the copies between replays. More rounds would only delay the first."""
_MOST_OPERATORS, _MOST_BYTES = 50_000, 256 * 2**20
"""In one graph, and in the copy of a block's inputs and outputs that it works on."""
_RECORDABLE = ("aten", "prims", "tremula_kernels")
Work = Callable[[Mapping[Key, Tensor], int], None]
"""Runs so many rounds on a call's tensors."""


class Gpu:
    """The CUDA calls."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._uploads = device, torch.cuda.Stream(device)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return cuda.capture(self.device, work).replay

    def upload(self, x: Tensor) -> Tensor:
        if x.device == self.device:
            return x
        with torch.cuda.stream(self._uploads):
            copy = x.to(self.device, non_blocking=True)
        computing = torch.cuda.current_stream(self.device)
        computing.wait_stream(self._uploads)
        copy.record_stream(computing)
        return copy

    def finish_uploads(self) -> None:
        """The caller may then overwrite its inputs, even pinned ones."""
        self._uploads.synchronize()


def graph_loop(step: Step, work: Work, call: Mapping[Key, Tensor]) -> "GraphLoop | None":
    """None if the schedule does not suit a graph. ``call`` is like those to come."""
    rounds, slots = step.schedule.rounds, step.layout.slots
    streams = {key for key in call if slots[key].life in (Life.CHUNK, Life.UPDATE)}
    operators = sum(len(routine.graph.nodes) * n for routine, n in step.runs.items()) / rounds
    size = sum(call[key].nbytes for key in streams) / rounds
    if operators > _MOST_OPERATORS or not suits_a_graph(step):
        return None
    most = min(rounds, _ENOUGH_OPERATORS / max(operators, 1), _MOST_BYTES / max(size, 1))
    block = max((n for n in range(1, int(most) + 1) if rounds % n == 0), default=1)
    gpu = Gpu(step.layout.devices[0])
    return GraphLoop(gpu, work, call, rounds, block, streams, set(step.written))


def suits_a_graph(step: Step) -> bool:
    """A graph has one GPU, and cannot branch, or call the host or another process."""
    spaces = (namespace_of(node) for routine in step.runs for node in routine.graph.nodes)
    return (
        [device.type for device in set(step.layout.devices)] == ["cuda"]
        and not any(isinstance(action, If) for action, _ in walk(step.schedule.body))
        and all(space in _RECORDABLE for space in spaces)
    )


class GraphLoop:
    def __init__(
        self,
        gpu: Gpu,
        work: Work,
        call: Mapping[Key, Tensor],
        rounds: int,
        block: int,
        streams: Collection[Key],
        written: Collection[Key],
    ) -> None:
        """The call's ``streams`` have rows for each of ``rounds``."""
        self._gpu, self._written = gpu, [key in written for key in call]
        self._block = block
        self._rows = [
            len(x) // rounds * self._block if k in streams else 0 for k, x in call.items()
        ]
        self._fixed = [
            torch.empty_like(x, device=gpu.device) for x in self._parts([*call.values()], 0)
        ]
        fixed = dict(zip(call, self._fixed, strict=True))
        self._replay = gpu.capture(lambda: work(fixed, block))

    def run(self, call: Mapping[Key, Tensor], rounds: int, done: ctypes.c_int64) -> None:
        tensors = [*call.values()]
        with DeferredInterrupt() as interrupt:
            for block in range(rounds // self._block):
                parts = self._parts(tensors, block)
                for fixed, part in zip(self._fixed, parts, strict=True):
                    fixed.copy_(self._gpu.upload(part))
                self._replay()
                for fixed, part, written in zip(self._fixed, parts, self._written, strict=True):
                    if written:
                        part.copy_(fixed)
                done.value += self._block
                interrupt.deliver()
        self._gpu.finish_uploads()

    def _parts(self, tensors: list[Tensor], block: int) -> list[Tensor]:
        pairs = zip(tensors, self._rows, strict=True)
        return [x.narrow(0, block * rows, rows) if rows else x for x, rows in pairs]
