"""Builds a file of C++ kernels, once for a processor, and calls them from PyTorch operators."""

import ctypes
import functools
import platform
import re
import subprocess
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tremula.cache import Cache, default_folder, digest
from tremula.errors import PlanError, TremulaError
from tremula.toolchain import MISSING, compiler, compiler_version

SOURCES = Path(__file__).with_name("native")
_FLAGS = (
    *("-O2", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-fvisibility=hidden", "-Wno-psabi"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fno-exceptions"),
)
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw")
INSTRUCTIONS = {"AVX2": _AVX2, "AVX512": (*_AVX512, "-mprefer-vector-width=512"), "NEON": ()}
_NUMBERS: dict[str, Any] = {"long": ctypes.c_int64, "double": ctypes.c_double}
_ELEMENTS = {"float": torch.float32, "double": torch.float64, "long": torch.int64}

_operators = torch.library.Library("tremula_kernels", "DEF")
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
"""Each kernel operator's function, for callers that need no dispatcher."""
SLOT_UPDATES: dict[Any, Any] = {}
"""For an operator that changes little of its first operand, one that does so in place."""


class BuildError(TremulaError):
    """The kernels cannot be built here."""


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


def _with_headers(name: str, found: dict[str, str]) -> dict[str, str]:
    if name not in found:
        found[name] = (SOURCES / name).read_text()
        for header in re.findall(r'#include "(.+)"', found[name]):
            _with_headers(header, found)
    return found


class Library:
    """``Library("file.cpp").name(...)`` calls the function that the file marks ``KERNEL name``.

    Pass a tensor or None for each pointer.
    """

    def __init__(self, source: str, flags: Sequence[str] = ()) -> None:
        self.source, self._flags = source, flags
        self._command: list[str] = []
        self._functions: dict[str, Any] = {}

    def load(self, cache: Cache | None = None) -> None:
        """Build the library if the cache lacks it. Raises BuildError."""
        program, vectors = compiler(), instructions()
        if program is None:
            raise BuildError(MISSING)
        if vectors is None:
            raise BuildError("The processor has neither AVX2 nor NEON.")
        settings = [*program, *_FLAGS, *INSTRUCTIONS[vectors]]
        command = [*settings, str(SOURCES / self.source), *self._flags]
        if command == self._command:
            return

        def build(folder: Path) -> None:
            done = subprocess.run([*command, "-o", folder / "kernels.so"], capture_output=True)
            if done.returncode:
                lines = done.stderr.decode(errors="replace").splitlines() or [""]
                reason = next((line for line in lines if "error" in line), lines[0])
                raise BuildError(f"{program[0]} cannot build the kernels ({reason[:300]}).")

        key = digest(settings, compiler_version(), self._flags, _with_headers(self.source, {}))
        try:
            entry = (cache or Cache(default_folder())).get_or_build(key, build)
            shared = ctypes.CDLL(str(entry / "kernels.so"))
        except (OSError, PlanError) as error:
            raise BuildError(f"The kernels cannot be stored or loaded ({error}).") from error
        for name, parameters in self._signatures.items():
            function = self._functions[name] = shared[name]
            function.argtypes = [_NUMBERS.get(kind, ctypes.c_void_p) for kind in parameters]
            function.restype = None
        self._command = command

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
