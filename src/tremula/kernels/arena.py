"""Keeps a step's temporary memory for the next step. ``native/arena.cpp`` says how."""

import contextlib
import weakref
from collections.abc import Iterable
from concurrent import futures
from pathlib import Path

import torch

from tremula.cache import Cache
from tremula.graph import Graph, new_bytes
from tremula.kernels.library import Library

_TORCH = Path(torch.__file__).parent
LIBRARY = Library(
    "arena.cpp",
    ("-O1", "-std=c++20", "-fexceptions", f"-I{_TORCH}/include", f"-L{_TORCH}/lib", "-lc10"),
)
_LARGE_TENSOR = 128 * 2**10
"""From this size on, malloc may go to the system."""
_FEWEST_BYTES = 8 * 2**20
_SECONDS_TO_LOAD = 0.1


class Arena:
    """Inside ``with``, this thread's large tensors come from the arena, once that is built.

    It needs PyTorch's headers, so it is built on first use; but it changes no result, so no step
    waits for that. The free memory goes back to the system when this object goes.
    """

    def __init__(self, cache: Cache | None = None) -> None:
        pool = futures.ThreadPoolExecutor(1)
        self._loading, self._ready = pool.submit(LIBRARY.load, cache), False
        pool.shutdown(wait=False)
        futures.wait([self._loading], _SECONDS_TO_LOAD)

    def __enter__(self) -> None:
        # If it cannot be built, malloc serves, which costs only page faults.
        if not self._ready and self._loading.done() and not self._loading.exception():
            weakref.finalize(self, LIBRARY.trim).atexit = False
            self._ready = True
        if self._ready:
            LIBRARY.serve_this_thread(True)

    def __exit__(self, *_: object) -> None:
        if self._ready:
            LIBRARY.serve_this_thread(False)


def is_worthwhile(graphs: Iterable[Graph]) -> bool:
    sizes = (new_bytes(node) for graph in graphs for node in graph.nodes)
    return sum(size for size in sizes if size >= _LARGE_TENSOR) >= _FEWEST_BYTES


def arena_for(graphs: Iterable[Graph], cache: Cache) -> Arena | contextlib.nullcontext[None]:
    """An arena, if ``graphs`` make enough large tensors."""
    return Arena(cache) if is_worthwhile(graphs) else contextlib.nullcontext()
