"""Device iterations on one GPU, as replays of a CUDA graph.

A graph works on fixed addresses, so a call passes through it in blocks of rounds. While the GPU
replays one block, the next block's inputs are uploaded on a stream of their own.
"""

import ctypes
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from tremula.graph import Key
from tremula.runtime.interrupts import DeferredInterrupt

_MOST_ROUNDS = 16
"""In one graph. More would save no launch time that shows, and delay the first round."""
Work = Callable[[Mapping[Key, Tensor], int], None]
"""Runs so many rounds on a call's tensors."""


class Gpu:
    """The CUDA calls."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._uploads = device, torch.cuda.Stream(device)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records ``work`` without running it."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.device)
        # Other threads, such as a data loader's, may go on using CUDA.
        recording = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with torch.cuda.device(self.device), recording:
            work()
        return graph.replay

    def upload(self, x: Tensor) -> Tensor:
        if x.device == self.device:
            return x
        with torch.cuda.stream(self._uploads):
            copy = x.to(self.device, non_blocking=True)
        computing = torch.cuda.current_stream(self.device)
        computing.wait_stream(self._uploads)
        copy.record_stream(computing)
        return copy


class GraphLoop:
    def __init__(
        self,
        gpu: Gpu,
        work: Work,
        call: Mapping[Key, Tensor],
        rounds: int,
        streams: Collection[Key],
        written: Collection[Key],
    ) -> None:
        """``call`` is like those to come. Its ``streams`` have rows for each of ``rounds``."""
        self._gpu, self._written = gpu, [key in written for key in call]
        self._block = max(n for n in range(1, _MOST_ROUNDS + 1) if rounds % n == 0)
        self._rows = [
            len(x) // rounds * self._block if k in streams else 0 for k, x in call.items()
        ]
        self._fixed = [
            torch.empty_like(x, device=gpu.device) for x in self._parts([*call.values()], 0)
        ]
        fixed, block = dict(zip(call, self._fixed, strict=True)), self._block
        self._replay = gpu.capture(lambda: work(fixed, block))

    def run(self, tensors: list[Tensor], iterations: int, done: ctypes.c_int64) -> None:
        with DeferredInterrupt() as interrupt:
            for block in range(iterations // self._block):
                parts = self._parts(tensors, block)
                for fixed, part in zip(self._fixed, parts, strict=True):
                    fixed.copy_(self._gpu.upload(part))
                self._replay()
                for fixed, part, written in zip(self._fixed, parts, self._written, strict=True):
                    if written:
                        part.copy_(fixed)
                done.value += self._block
                interrupt.deliver()

    def _parts(self, tensors: list[Tensor], block: int) -> list[Tensor]:
        pairs = zip(tensors, self._rows, strict=True)
        return [x.narrow(0, block * rows, rows) if rows else x for x, rows in pairs]
