"""Builds kernels' libraries while the model that wants them is still being traced."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

import torch

from tremula.cache import Cache
from tremula.kernels.library import Library, load_all
from tremula.toolchain import compiler, warn_once

Result = TypeVar("Result")
_aside: ContextVar[tuple[ThreadPoolExecutor, dict[Library, Future[None]]] | None] = ContextVar(
    "builds", default=None
)


def require(libraries: Iterable[Library], cache: Cache | None) -> dict[Library, str]:
    """Returns the reason for each of ``libraries`` that is known not to build."""
    if (aside := _aside.get()) is None:
        return load_all(libraries, cache)
    pool, started = aside
    for library in libraries:
        if library not in started:
            started[library] = pool.submit(library.load, cache)
    return {}


def warn_of(failures: Mapping[Library, str]) -> None:
    if failures:
        warn_once(next(iter(failures.values())), "PyTorch's own operators run, more slowly.")


def with_builds_aside(trace: Callable[[], Result]) -> Result:
    """Tracing needs no library, so it takes for granted that they will build.

    If one does not, ``trace`` runs again, and then waits for each answer.
    """
    if compiler() is None:
        return trace()
    started: dict[Library, Future[None]] = {}
    pool = ThreadPoolExecutor(max(torch.get_num_threads(), 2))
    token = _aside.set((pool, started))
    try:
        result = trace()
        failed = any(build.exception() for build in started.values())
    finally:
        _aside.reset(token)
        pool.shutdown(cancel_futures=True)
    return trace() if failed else result
