"""Calls a function on a module as soon as the program has imported it."""

import fnmatch
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


def call_after(hooks: Mapping[str, Hook]) -> None:
    """Each key is a module's name, in which ``*`` stands for any text."""
    watcher = _Watcher(hooks)
    for name, module in list(sys.modules.items()):
        if hook := watcher.hook_for(name):
            hook(module)
    sys.meta_path.insert(0, watcher)


class _Watcher:
    def __init__(self, hooks: Mapping[str, Hook]) -> None:
        self._hooks = [(re.compile(fnmatch.translate(name)), hook) for name, hook in hooks.items()]

    def hook_for(self, name: str) -> Hook | None:
        return next((hook for pattern, hook in self._hooks if pattern.match(name)), None)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if hook := self.hook_for(name):
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    if spec.loader is not None:
                        spec.loader = _Loader(spec.loader, hook)  # type: ignore[assignment]
                    return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, hook: Hook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook(module)
