"""Loads compiled routines, and calls them through ``loop.cpp``."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tremula._torch import inductor
from tremula.backends.cache import Cache, digest

_SOURCE = Path(__file__).with_name("loop.cpp")


def compiler() -> list[str] | None:
    """The command that Inductor compiles C++ with, or None if it is not installed."""
    command = shlex.split(
        os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    )
    return command if shutil.which(command[0]) else None


class _Phase(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.c_int64),
        ("repeats", ctypes.c_int64),
        ("streams", ctypes.c_char_p),
    )


def driver_key() -> str:
    return digest(_SOURCE.read_text())


@functools.cache
def _driver(cache: Cache) -> ctypes.PyDLL:
    def build(folder: Path) -> None:
        libraries = Path(torch.__file__).with_name("lib")
        flags = ["-O2", "-std=c++17", "-shared", "-fPIC", f"-L{libraries}"]
        if sys.platform == "darwin":
            flags += ["-undefined", "dynamic_lookup"]
        output = ["-o", str(folder / "loop.so"), "-ltorch_cpu"]
        command = [*(compiler() or ["c++"]), *flags, str(_SOURCE), *output]
        subprocess.run(command, check=True, capture_output=True)

    # A PyDLL keeps the interpreter's lock, which routines release themselves, and raises
    # whatever Python exception a function sets.
    library = ctypes.PyDLL(str(cache.get_or_build(driver_key(), build) / "loop.so"))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.tremula_call.argtypes = (pointer, ctypes.py_object, count)
    library.tremula_call.restype = ctypes.py_object
    library.tremula_loop.argtypes = (pointer, count, ctypes.py_object, count, pointer)
    library.tremula_loop.restype = None
    return library


class NativeKernel:
    def __init__(
        self,
        cache: Cache,
        library: Path,
        constants: list[Tensor],
        results: int,
    ) -> None:
        self.driver = _driver(cache)
        self._library = ctypes.CDLL(str(library))
        self.entry = ctypes.cast(self._library[inductor.ENTRY_SYMBOL], ctypes.c_void_p)
        self.constants, self._results = constants, results

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        handles = inductor.to_handles([*arguments, *self.constants])
        return inductor.from_handles(self.driver.tremula_call(self.entry, handles, self._results))


class NativeLoop:
    """Runs kernels in turn, each some number of times, for many iterations."""

    def __init__(self, phases: Sequence[tuple[NativeKernel, int, Sequence[bool]]]) -> None:
        """Each phase is a kernel, its repeats, and which of its arguments advance by a row."""
        self._kernels = [kernel for kernel, _, _ in phases]
        flags = [bytes([*streams, *[0] * len(k.constants)]) for k, _, streams in phases]
        self._phases = (_Phase * len(phases))(
            *(
                _Phase(kernel.entry, len(streams), repeats, streams)
                for (kernel, repeats, _), streams in zip(phases, flags, strict=True)
            )
        )
        self._completed = ctypes.c_int64()

    @property
    def completed(self) -> int:
        """The iterations that the last run finished, which matters if it was interrupted."""
        return self._completed.value

    def run(self, arguments: Sequence[Sequence[Tensor]], iterations: int) -> None:
        tensors: list[Tensor] = []
        for kernel, own in zip(self._kernels, arguments, strict=True):
            tensors += own
            tensors += kernel.constants
        self._completed.value = 0
        self._kernels[0].driver.tremula_loop(
            self._phases,
            len(self._phases),
            inductor.to_handles(tensors),
            iterations,
            ctypes.byref(self._completed),
        )
