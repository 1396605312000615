"""Keeps a step's temporary memory for the next step. ``native/arena.cpp`` says how."""

import contextlib
import weakref
from collections.abc import Iterable
from pathlib import Path

import torch

from tremula.cache import Cache
from tremula.graph import Graph, new_bytes
from tremula.kernels.library import BuildError, Library

_TORCH = Path(torch.__file__).parent
LIBRARY = Library(
    "arena.cpp",
    ("-O1", "-std=c++20", "-fexceptions", f"-I{_TORCH}/include", f"-L{_TORCH}/lib", "-lc10"),
)
_LARGE_TENSOR = 128 * 2**10
"""From this size on, malloc may go to the system."""
_FEWEST_BYTES = 8 * 2**20


class Arena:
    """Inside ``with``, this thread's large tensors come from the arena.

    The free memory goes back to the system when this object goes.
    """

    def __init__(self) -> None:
        weakref.finalize(self, LIBRARY.trim).atexit = False

    def __enter__(self) -> None:
        LIBRARY.serve_this_thread(True)

    def __exit__(self, *_: object) -> None:
        LIBRARY.serve_this_thread(False)


def is_worthwhile(graphs: Iterable[Graph]) -> bool:
    sizes = (new_bytes(node) for graph in graphs for node in graph.nodes)
    return sum(size for size in sizes if size >= _LARGE_TENSOR) >= _FEWEST_BYTES


def arena_for(graphs: Iterable[Graph], cache: Cache) -> Arena | contextlib.nullcontext[None]:
    """An arena, if ``graphs`` make enough large tensors and it can be built."""
    if is_worthwhile(graphs):
        with contextlib.suppress(BuildError):  # The kernels warn of a missing compiler.
            LIBRARY.load(cache)
            return Arena()
    return contextlib.nullcontext()
