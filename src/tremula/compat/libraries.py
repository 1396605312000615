"""Skips building and loading libraries that link to Poplar. Other libraries are left alone.

Such a library registers operators or graph patterns as it loads, and Python never calls it.
Its operators are found by name when ``custom_op`` asks for them, so none is lost silently.
"""

import functools
import genericpath
import os
import pathlib
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from tremula.compat.notices import notify

_POPLAR = "(poplar|popart|popops|poplin|popnn|poprand|poputil|popsparse|poprithms|gcl)"
_MAKEFILE_DEPTH = 4
"""How many folders, from a library's own upwards, may hold the Makefile that builds it."""


def pretend_built() -> None:
    """Programs check that a library exists before they load it, and exit or run ``make``."""
    for owner, names in ((os.path, ("exists", "isfile")), (pathlib.Path, ("exists", "is_file"))):
        for name in names:
            setattr(owner, name, _or_unbuilt(getattr(owner, name)))
    # Pickle looks for these two where they were defined.
    genericpath.exists, genericpath.isfile = os.path.exists, os.path.isfile


def skip_loading(ctypes: ModuleType) -> None:
    """``torch.ops.load_library`` comes through here too."""
    load = ctypes.CDLL.__init__

    @functools.wraps(load)
    def load_or_skip(library: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        try:
            load(library, name, *args, **kwargs)
        except OSError as error:
            if not (re.search(rf"\blib{_POPLAR}\.so", str(error)) or _is_unbuilt(name)):
                raise
            _announce(name)
            library.__class__ = type("SkippedLibrary", (type(library),), _REFUSALS)
            library._name, library._handle = os.fsdecode(name), 0

    ctypes.CDLL.__init__ = load_or_skip


def needs_poplar(source: str) -> bool:
    """Whether a C++ file includes Poplar's headers."""
    return re.search(rf'#\s*include\s*[<"]{_POPLAR}/', _text_of(source)) is not None


def skip_building(module: Any) -> None:
    """``examples_utils.load_lib`` compiles a C++ file, and loads the result."""
    build = module.load_lib

    @functools.wraps(build)
    def build_or_skip(filepath: str, *args: Any, **kwargs: Any) -> Any:
        if not needs_poplar(filepath):
            return build(filepath, *args, **kwargs)
        _announce(filepath)
        return _Skipped(filepath)

    module.load_lib = build_or_skip


class _Skipped:
    """A library that was not loaded."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, symbol: str) -> NoReturn:
        raise AttributeError(
            f"{self._name} needs Poplar and was skipped, so it has no function {symbol!r}. "
            "Write that function in Python, or build it without Poplar."
        )

    __getitem__ = __getattr__


_REFUSALS = {"__getattr__": _Skipped.__getattr__, "__getitem__": _Skipped.__getitem__}


def _or_unbuilt(test: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(test)
    def test_or_unbuilt(path: Any, *args: Any, **kwargs: Any) -> bool:
        if test(path, *args, **kwargs):
            return True
        if unbuilt := _is_unbuilt(path):
            _announce(path)
        return unbuilt

    return test_or_unbuilt


def _is_unbuilt(path: object) -> bool:
    """Whether ``path`` is missing, and a Makefile nearby would link it to Poplar."""
    if not isinstance(path, str | bytes | os.PathLike):
        return False
    text = os.fsdecode(path)
    if not text.endswith(".so") or "\0" in text or os.path.lexists(text):
        return False
    library = pathlib.Path(os.path.abspath(text))
    for folder in library.parents[:_MAKEFILE_DEPTH]:
        rules = _text_of(folder / "Makefile")
        if re.search(rf"(?<![\w.-]){re.escape(library.name)}\b", rules):
            return re.search(rf"-l{_POPLAR}\b", rules) is not None
    return False


def _text_of(path: str | os.PathLike[str]) -> str:
    try:
        return pathlib.Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _announce(path: Any) -> None:
    notify(
        f"skipped {os.path.realpath(os.fsdecode(path))}, which needs Poplar. "
        "custom_op looks its operators up among the registered PyTorch functions."
    )
