"""Compiles a routine with Inductor: to C++ for a CPU, and to Triton for a GPU."""

import contextlib
import copy
import shutil
from pathlib import Path

import torch
from torch import Tensor, fx

from tremula import __version__
from tremula._torch import inductor
from tremula.backends import flat
from tremula.backends.module import Kernel, let_views_copy, to_fx, to_module
from tremula.backends.native import NativeKernel
from tremula.cache import Cache, digest
from tremula.transforms.routine import Routine


def _examples(specs: list, device: torch.device) -> list[Tensor]:
    return list(inductor.fake_examples(lambda: [spec.empty(device) for spec in specs]))


class GpuCompilation:
    """Inductor keeps the result in its own cache."""

    def __init__(self, routine: Routine) -> None:
        self._routine = routine

    def is_cached(self) -> bool:
        return False

    def kernel(self) -> Kernel:
        routine = self._routine
        examples = _examples(list(routine.arguments.values()), routine.device)
        function = inductor.compile_callable(to_module(to_fx(routine)), examples)
        return lambda arguments: function(*arguments)


class CpuCompilation:
    def __init__(self, routine: Routine, cache: Cache) -> None:
        self._routine, self._cache = routine, cache
        self._graph = graph = to_fx(routine)
        let_views_copy(graph)
        self._specs = list(routine.arguments.values())
        # The code has no names of the model's, so layers that are alike share one entry.
        code = graph.python_code("self").src
        settings = (inductor.SETTINGS, inductor.CPU_SETTINGS, torch.get_num_threads())
        self._key = digest(__version__, settings, flat.HEADER.read_text(), code, self._specs)

    def is_cached(self) -> bool:
        return self._cache.get(self._key) is not None

    def kernel(self) -> Kernel:
        entry = self._cache.get_or_build(self._key, self._build)
        constants, arena = torch.load(entry / "constants.pt", weights_only=True)
        results = len(self._routine.results)
        library = entry / "routine.so"
        return NativeKernel(self._cache, library, constants, arena, results)

    def _build(self, folder: Path) -> None:
        library, constants, arena = self._flat() or (*inductor.compile_library(*self._job()), None)
        shutil.copy(library, folder / "routine.so")
        torch.save((constants, arena), folder / "constants.pt")

    def _flat(self) -> tuple[Path, list[Tensor], int] | None:
        if not self._routine.results and flat.is_small(self._graph):
            with contextlib.suppress(flat.NotFlat):
                generated = inductor.generate(*self._job())
                source, arena = flat.translate(generated, self._specs)
                return inductor.compile_source(source), list(generated.constants.values()), arena
        return None

    def _job(self) -> tuple[fx.GraphModule, list[Tensor]]:
        """Inductor changes the graph that it is given."""
        return to_module(copy.deepcopy(self._graph)), _examples(self._specs, self._routine.device)


Compilation = CpuCompilation | GpuCompilation


def prepare(routine: Routine, cache: Cache) -> Compilation:
    if routine.device.type == "cpu":
        return CpuCompilation(routine, cache)
    return GpuCompilation(routine)
