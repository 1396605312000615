"""Loads a file of C++ kernels, and calls them from PyTorch operators."""

import contextlib
import ctypes
import functools
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from tremula.cache import Cache, default_folder, digest
from tremula.errors import PlanError
from tremula.kernels.sources import BUILT, INSTRUCTIONS, SOURCES, Build, BuildError
from tremula.toolchain import compiler_version

_NUMBERS: dict[str, Any] = {"long": ctypes.c_int64, "double": ctypes.c_double}
_ELEMENTS = {"float": torch.float32, "double": torch.float64, "long": torch.int64}

_operators = torch.library.Library("tremula_kernels", "DEF")
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
"""Each kernel operator's function, for callers that need no dispatcher."""
SLOT_UPDATES: dict[Any, Any] = {}
"""For an operator that changes little of its first operand, one that does so in place."""
INTERCEPTOR: ContextVar[Callable[..., None] | None] = ContextVar("interceptor", default=None)
"""If set, it is given each C function with its arguments, and makes the call."""


def instructions() -> str | None:
    """The vector instructions that PyTorch uses here, if kernels can too."""
    if platform.machine() in ("aarch64", "arm64"):
        return "NEON"
    found = torch.backends.cpu.get_cpu_capability()
    return found if found in INSTRUCTIONS else None


def kernel_operator(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a function an operator that graphs can hold.

    The function allocates its results and calls a ``Library``. It also gives the results' forms
    while tracing, when the library does nothing. It must accept operands with any strides.
    """

    def define(function: Callable[..., Any]) -> Any:
        name = _operators.define(f"{function.__name__}{schema}")
        for device in ("CPU", "CUDA", "Meta"):
            _operators.impl(name, function, device)
        operator = getattr(torch.ops.tremula_kernels, name).default
        IMPLEMENTATIONS[operator] = function
        return operator

    return define


def _open(build: Build, cache: Cache) -> ctypes.CDLL:
    name = build.file_name()
    with contextlib.suppress(OSError):  # It is absent, or was built for a newer system.
        return ctypes.CDLL(str(BUILT / name))
    try:
        key = digest(name, compiler_version())
        entry = cache.get_or_build(key, lambda folder: build.run(folder / name))
        return ctypes.CDLL(str(entry / name))
    except (OSError, PlanError) as error:
        raise BuildError(f"The kernels cannot be stored or loaded ({error}).") from error


class Library:
    """``Library("file.cpp").name(...)`` calls the function that the file marks ``KERNEL name``.

    Pass a tensor or None for each pointer.
    """

    def __init__(self, source: str, flags: Sequence[str] = ()) -> None:
        self.source, self._flags = source, flags
        self._settings: tuple[str | None, str] | None = None
        self._functions: dict[str, Any] = {}

    def load(self, cache: Cache | None = None) -> None:
        """Build the library if it is neither installed nor in the cache. Raises BuildError."""
        if (vectors := instructions()) is None:
            raise BuildError("The processor has neither AVX2 nor NEON.")
        if (settings := (os.environ.get("CXX"), vectors)) == self._settings:
            return
        shared = _open(Build(self.source, vectors, self._flags), cache or Cache(default_folder()))
        for name, parameters in self._signatures.items():
            function = self._functions[name] = shared[name]
            function.argtypes = [_NUMBERS.get(kind, ctypes.c_void_p) for kind in parameters]
            function.restype = None
        self._settings = settings

    @functools.cached_property
    def _signatures(self) -> dict[str, list[str]]:
        """Each kernel's parameter types, without ``const``."""
        text = re.sub(r"//.*|\bconst ", "", (SOURCES / self.source).read_text())
        return {
            name: [parameter.split()[0] for parameter in parameters.split(",") if parameter]
            for name, parameters in re.findall(r"KERNEL (\w+)\(([^)]*)\)", text)
        }

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_") or name not in self._signatures:
            raise AttributeError(f"{self.source} has no kernel named {name}")
        kinds = self._signatures[name]
        pointers = [(i, _ELEMENTS.get(k[:-1])) for i, k in enumerate(kinds) if k.endswith("*")]

        def call(*arguments: Any) -> None:
            passed = list(arguments)
            if len(passed) != len(kinds):
                raise TypeError(f"{name} takes {len(kinds)} arguments, not {len(passed)}")
            for position, dtype in pointers:
                if isinstance(x := passed[position], Tensor):
                    if x.is_meta:
                        return
                    if dtype is not None and x.dtype is not dtype:
                        raise TypeError(f"Argument {position} of {name} is {x.dtype}, not {dtype}")
                    passed[position] = x.data_ptr()
            if not self._functions:
                self.load()
            torch.get_num_threads()  # In a new thread, this passes PyTorch's setting to OpenMP.
            if intercept := INTERCEPTOR.get():
                return intercept(self._functions[name], arguments, passed)
            self._functions[name](*passed)

        setattr(self, name, call)
        return call


def load_all(libraries: Iterable[Library], cache: Cache | None) -> dict[Library, str]:
    """Build ``libraries`` side by side. Returns the reason for each one that failed."""
    failures: dict[Library, str] = {}

    def load(library: Library) -> None:
        try:
            library.load(cache)
        except BuildError as error:
            failures[library] = str(error)

    with ThreadPoolExecutor() as pool:
        list(pool.map(load, dict.fromkeys(libraries)))
    return failures
