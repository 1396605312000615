"""PyTorch's settings and state for CUDA."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tremula._torch.versions import abandon_capture

_switching, _recording = threading.Lock(), threading.Lock()
_lowered, _inside = False, 0


def uses_tf32() -> bool:
    """Whether the program lets float32 products round their operands to 10 bits."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextlib.contextmanager
def convolutions_as_products() -> Iterator[None]:
    """float32 is float32: convolutions use TF32 only if products do, unlike PyTorch's default."""
    global _lowered, _inside
    with _switching:  # The switch is the process's, so the last thread to leave puts it back.
        # Reading it raises if the program has set cuDNN's precision itself, in the newer way.
        with contextlib.suppress(RuntimeError):
            if not _lowered and torch.backends.cudnn.allow_tf32 and not uses_tf32():
                torch.backends.cudnn.allow_tf32, _lowered = False, True
        _inside += 1
    try:
        yield
    finally:
        with _switching:
            _inside -= 1
            if _lowered and not _inside:
                torch.backends.cudnn.allow_tf32, _lowered = True, False


def capture(device: torch.device, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Records ``work`` without running it. If that fails, PyTorch's state is as it was."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    # Starting a capture frees every device's cached memory, which would spoil one under way.
    with _recording, torch.cuda.device(device):
        try:
            _record(graph, pool, work)
        except BaseException:
            abandon_capture(graph, torch.cuda.current_device(), pool)
            # Only a capture that ends tells the random generator that none is under way.
            _record(torch.cuda.CUDAGraph(), None, lambda: torch.zeros(1, device=device))
            raise
    return graph


def _record(graph: torch.cuda.CUDAGraph, pool: Any, work: Callable[[], object]) -> None:
    stream = torch.cuda.current_stream()
    try:
        # Other threads, such as a data loader's, may go on using CUDA.
        with torch.cuda.graph(graph, pool, torch.cuda.Stream(), capture_error_mode="thread_local"):
            work()
    finally:
        torch.cuda.set_stream(stream)  # PyTorch does not, if the capture cannot be ended.
