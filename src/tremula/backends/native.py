"""Loads compiled routines, and runs them and whole schedules through ``interpreter.cpp``."""

import ctypes
import functools
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tremula._torch import inductor
from tremula.backends import replay
from tremula.backends.encoding import Encoder
from tremula.cache import Cache, digest
from tremula.graph import Key
from tremula.kernels.sources import with_headers
from tremula.toolchain import compiler
from tremula.transforms.routine import Routine
from tremula.transforms.schedule import Make, Schedule, walk

_SOURCE = Path(__file__).with_name("interpreter.cpp")


@functools.cache
def _driver(cache: Cache) -> ctypes.PyDLL:
    def build(folder: Path) -> None:
        home = Path(torch.__file__).parent
        flags = ["-O2", "-std=c++20", "-shared", "-fPIC", f"-L{home}/lib"]
        if sys.platform == "darwin":
            flags += ["-undefined", "dynamic_lookup"]
        output = ["-o", str(folder / "interpreter.so"), "-ltorch_cpu"]
        command = [*(compiler() or ["c++"]), *flags, str(_SOURCE), *output]
        subprocess.run(command, check=True, capture_output=True)

    # A PyDLL keeps the interpreter's lock, which the driver releases itself, and raises
    # whatever Python exception a function sets.
    key = digest(with_headers(_SOURCE))
    library = ctypes.PyDLL(str(cache.get_or_build(key, build) / "interpreter.so"))
    pointer, count, python = ctypes.c_void_p, ctypes.c_int64, ctypes.py_object
    for function, arguments, result in (
        (library.tremula_call, (pointer, count, python, count), python),
        (library.tremula_load, (pointer, python), pointer),
        (library.tremula_run, (pointer, python, count, pointer), None),
        (library.tremula_free, (pointer,), None),
        (library.tremula_serve, (ctypes.c_char_p, python), None),
        (library.tremula_keep, (pointer,), None),
    ):
        function.argtypes, function.restype = arguments, result
    replay.serve(library)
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


class NativeInterpreter:
    """Runs a schedule whose routines are all compiled, without returning to Python."""

    def __init__(
        self,
        schedule: Schedule,
        fixed: Mapping[Key, Tensor],
        call: Sequence[Key],
        kernels: Mapping[Routine, NativeKernel],
    ) -> None:
        """``fixed`` has the tensors that are the same in every call, and ``call`` the others."""
        self._kernels, tensors, entries = kernels, dict(fixed), {}
        for number, (routine, kernel) in enumerate(kernels.items()):
            extras = {Key("extra", (number, i)): x for i, x in enumerate(kernel.extras)}
            entries[routine] = (kernel.entry.value or 0, kernel.flat, list(extras))
            tensors |= extras
        for action, _ in walk(schedule.body):
            if isinstance(action, Make):  # One element is enough to show the shape and type.
                spec = action.spec
                tensors[Key("form", spec)] = torch.empty((), dtype=spec.dtype).expand(spec.shape)
        words = Encoder([*tensors, *call], entries).schedule(schedule)
        driver = next(iter(kernels.values())).driver
        handles = inductor.to_handles([*tensors.values()])
        self._program = driver.tremula_load((ctypes.c_int64 * len(words))(*words), handles)
        weakref.finalize(self, driver.tremula_free, self._program)
        self._run = driver.tremula_run

    def run(self, call: Mapping[Key, Tensor], rounds: int, done: ctypes.c_int64) -> None:
        """``done`` counts the finished rounds, which matters if the run is interrupted."""
        handles = inductor.to_handles([*call.values()])
        self._run(self._program, handles, rounds, ctypes.addressof(done))
