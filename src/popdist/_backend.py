"""Communication between instances. The one back end is torch.distributed."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from popdist._context import getInstanceIndex, getNumInstances, sdk_errors

_Result = TypeVar("_Result")

# These describe the whole process, as torch.distributed's default group does.
_registered = False
_initialized = False


def registerDefaultBackend() -> None:
    """Choose torch.distributed. ``init`` does this too."""
    global _registered
    _registered = True


def registerBackend(path: str) -> None:
    """Back ends that are shared libraries need Poplar, so this raises."""
    raise RuntimeError(
        f"The PopDist back end {path!r} needs Poplar, and cannot be loaded. Call popdist.init(), "
        "after torch.distributed.init_process_group() if you want a back end of your own."
    )


def isBackendRegistered() -> bool:
    return _registered


def isBackendInitialized() -> bool:
    return _initialized


@sdk_errors()
def init() -> None:
    """Connect to the other instances. All must call it; calling it again does nothing."""
    global _initialized
    registerDefaultBackend()
    if getNumInstances() > 1:
        from tremula.runtime import process_group

        process_group.ensure(getInstanceIndex(), getNumInstances())
    _initialized = True


def initializeBackend() -> None:
    """The same as ``init``."""
    init()


def finalizeBackend() -> None:
    """Disconnect from the other instances. This also happens when the program ends."""
    global _initialized
    if _initialized and getNumInstances() > 1:
        from tremula.runtime import meeting, process_group

        meeting.leave()
        process_group.shut_down()
    _initialized = False


@sdk_errors()
def synchronize() -> None:
    """Wait until every instance has called this."""
    init()
    if getNumInstances() > 1:
        from tremula.runtime import meeting

        meeting.maximum()


def execute_on_instances(
    instances: Iterable[int], function: Callable[..., _Result], /, *args: Any, **kwargs: Any
) -> _Result | None:
    """Call ``function`` on some instances, while the others wait for them and get None.

    Every instance must call this. Afterwards all can read a file that ``function`` wrote.
    It may read sharded state, but make no collective call unless all instances are chosen.
    """
    chosen = set(instances)
    if unknown := chosen.difference(range(getNumInstances())):
        raise ValueError(
            f"The job has the instances 0 to {getNumInstances() - 1}, and not {unknown}."
        )
    synchronize()
    if getNumInstances() == 1:
        return function(*args, **kwargs) if chosen else None
    from tremula.runtime import meeting

    try:
        with meeting.apart() if len(chosen) < getNumInstances() else contextlib.nullcontext():
            result = function(*args, **kwargs) if getInstanceIndex() in chosen else None
    except Exception:
        _find_failure(failed=True)
        raise
    if (failed := _find_failure(failed=False)) is not None:
        raise RuntimeError(f"Another process has failed: see the error of instance {failed}.")
    return result


@sdk_errors()
def _find_failure(failed: bool) -> int | None:
    """Wait for all instances, and return one that has failed."""
    from tremula.runtime import meeting

    (index,) = meeting.maximum([getInstanceIndex() if failed else -1])
    return index if index >= 0 else None
