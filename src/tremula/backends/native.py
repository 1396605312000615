"""Loads compiled routines, and calls them through ``loop.cpp``."""

import ctypes
import functools
import subprocess
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tremula._torch import inductor
from tremula.cache import Cache, digest
from tremula.graph import Spec
from tremula.toolchain import compiler

_SOURCE = Path(__file__).with_name("loop.cpp")


class _Phase(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("flat", ctypes.c_int64),
        ("repeats", ctypes.c_int64),
        ("count", ctypes.c_int64),
        ("arguments", ctypes.POINTER(ctypes.c_int64)),
    )


@functools.cache
def _driver(cache: Cache) -> ctypes.PyDLL:
    def build(folder: Path) -> None:
        home = Path(torch.__file__).parent
        flags = ["-O2", "-std=c++20", "-shared", "-fPIC", f"-L{home}/lib"]
        if sys.platform == "darwin":
            flags += ["-undefined", "dynamic_lookup"]
        output = ["-o", str(folder / "loop.so"), "-ltorch_cpu"]
        command = [*(compiler() or ["c++"]), *flags, str(_SOURCE), *output]
        subprocess.run(command, check=True, capture_output=True)

    # A PyDLL keeps the interpreter's lock, which the driver releases itself, and raises
    # whatever Python exception a function sets.
    key = digest(_SOURCE.read_text())
    library = ctypes.PyDLL(str(cache.get_or_build(key, build) / "loop.so"))
    pointer, count, python = ctypes.c_void_p, ctypes.c_int64, ctypes.py_object
    for function, arguments, result in (
        (library.tremula_call, (pointer, count, python, count), python),
        (library.tremula_new_loop, (pointer, count, python), pointer),
        (library.tremula_run_loop, (pointer, python, count, pointer), None),
        (library.tremula_free_loop, (pointer,), None),
    ):
        function.argtypes, function.restype = arguments, result
    return library


class NativeKernel:
    def __init__(
        self,
        cache: Cache,
        library: Path,
        constants: list[Tensor],
        arena: int | None,
        results: int,
    ) -> None:
        """A flat routine has an ``arena`` of so many bytes."""
        self.driver, self.flat = _driver(cache), arena is not None
        self._library = ctypes.CDLL(str(library))
        symbol = "tremula_routine" if self.flat else inductor.ENTRY_SYMBOL
        self.entry = ctypes.cast(self._library[symbol], ctypes.c_void_p)
        self._results = results
        self.extras = constants + ([] if arena is None else [torch.empty(arena, dtype=torch.uint8)])
        """What follows the routine's arguments."""

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        handles = inductor.to_handles([*arguments, *self.extras])
        results = self.driver.tremula_call(self.entry, self.flat, handles, self._results)
        return inductor.from_handles(results)


@dataclass(frozen=True)
class Row:
    """Stands for a tensor that each run of a loop is given anew."""

    index: int
    spec: Spec | None
    """Set if each call of the kernel takes the next row of the tensor."""


class NativeLoop:
    """Runs kernels in turn, each some number of times, for many iterations."""

    def __init__(self, phases: Sequence[tuple[NativeKernel, int, Sequence[Tensor | Row]]]) -> None:
        """Each phase is a kernel, its repeats, and its arguments."""
        self._kernels = [kernel for kernel, _, _ in phases]
        operands = [[*arguments, *kernel.extras] for kernel, _, arguments in phases]
        own = [x for arguments in operands for x in arguments if isinstance(x, Tensor)]
        numbers, self._phases = iter(range(len(own))), (_Phase * len(phases))()
        for index, ((kernel, repeats, _), arguments) in enumerate(
            zip(phases, operands, strict=True)
        ):
            table: list[int] = []
            for x in arguments:
                if isinstance(x, Row):
                    table += (len(own) + x.index, x.spec.nbytes if x.spec else -1)
                else:
                    table += (next(numbers), -1)
            array = (ctypes.c_int64 * len(table))(*table)
            self._phases[index] = _Phase(kernel.entry, kernel.flat, repeats, len(arguments), array)
        driver = self._kernels[0].driver
        self._loop = driver.tremula_new_loop(self._phases, len(phases), inductor.to_handles(own))
        weakref.finalize(self, driver.tremula_free_loop, self._loop)
        self._run = driver.tremula_run_loop

    def run(self, tensors: list[Tensor], iterations: int, done: ctypes.c_int64) -> None:
        """``done`` counts the finished iterations, which matters if the run is interrupted."""
        self._run(self._loop, inductor.to_handles(tensors), iterations, ctypes.addressof(done))
