"""Supplies the C++ operators that PopXL's programs build on import, and their build tools."""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from tremula.compat.libraries import needs_poplar


def _barrier() -> None:
    popdist = importlib.import_module("popdist")
    popdist.init()
    popdist.synchronize()


_IF_MISSING: dict[str, dict[str, Any]] = {
    "cppimport": {},
    "cppimport.import_hook": {},
    "mpi4py": {"MPI": SimpleNamespace(COMM_WORLD=SimpleNamespace(Barrier=_barrier))},
}


class _Loader:
    def __init__(self, members: dict[str, Any]) -> None:
        self._members = members

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._members)


def _spec(name: str, members: dict[str, Any]) -> ModuleSpec:
    return ModuleSpec(name, _Loader(members), is_package=True)  # type: ignore[arg-type]


class _Operators:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        folders = path or () if "cppimport.import_hook" in sys.modules else ()
        for source in (os.path.join(folder, name.rpartition(".")[2]) for folder in folders):
            if needs_poplar(f"{source}.cpp") and not os.path.exists(f"{source}.py"):
                return _spec(name, importlib.import_module("popxl._bindings").members(name))
        return None


class _Missing:
    """Only for PopXL's programs: other libraries would take a stand-in for the real thing."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> ModuleSpec | None:
        wanted = name in _IF_MISSING and ("popxl" in sys.modules or name.startswith("cppimport"))
        return _spec(name, _IF_MISSING[name]) if wanted else None


def supply(*_: object) -> None:
    """Again after the real cppimport has put its own finder first."""
    others = [finder for finder in sys.meta_path if finder not in (_Operators, _Missing)]
    sys.meta_path[:] = [_Operators, *others, _Missing]
