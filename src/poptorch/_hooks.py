"""Functions that run around every model's ``forward`` as it compiles."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator

from torch.utils.hooks import RemovableHandle

Hook = Callable[[], object]
_before: OrderedDict[int, Hook] = OrderedDict()
_after: OrderedDict[int, Hook] = OrderedDict()


def _register(hooks: OrderedDict[int, Hook], hook: Hook, kind: str) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"{kind} hook must be callable")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def registerPreCompileHook(hook: Hook) -> RemovableHandle:
    """Call ``hook()`` before any model is captured, until the handle's ``remove()``."""
    return _register(_before, hook, "Pre-compile")


def registerPostCompileHook(hook: Hook) -> RemovableHandle:
    """Call ``hook()`` after any model is captured, even if that fails."""
    return _register(_after, hook, "Post-compile")


@contextlib.contextmanager
def compile_hooks() -> Iterator[None]:
    try:
        for hook in list(_before.values()):
            hook()
        yield
    finally:
        for hook in list(_after.values()):
            hook()
