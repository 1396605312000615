"""Compiles a routine with Inductor: to C++ for a CPU, and to Triton for a GPU."""

import shutil
from pathlib import Path

import torch
from torch import Tensor

from tremula import __version__
from tremula._torch import inductor
from tremula.backends.cache import Cache, digest
from tremula.backends.module import Kernel, to_fx, to_module
from tremula.backends.native import NativeKernel
from tremula.backends.small_products import inline_small_products
from tremula.transforms.routine import Routine


class Compilation:
    def __init__(self, routine: Routine, cache: Cache) -> None:
        self._routine, self._cache = routine, cache
        self._graph = to_fx(routine)
        if routine.device.type == "cpu":
            inline_small_products(self._graph)
        # The code has no names of the model's, so layers that are alike share one entry.
        code = self._graph.python_code("self").src
        specs = list(routine.arguments.values())
        self._key = digest(__version__, inductor.SETTINGS, code, specs, torch.get_num_threads())

    def is_cached(self) -> bool:
        return self._routine.device.type == "cpu" and self._cache.get(self._key) is not None

    def kernel(self) -> Kernel:
        routine = self._routine
        if routine.device.type != "cpu":
            function = inductor.compile_callable(to_module(self._graph), self._examples())
            return lambda arguments: function(*arguments)
        entry = self._cache.get_or_build(self._key, self._build)
        constants = torch.load(entry / "constants.pt", weights_only=True)
        return NativeKernel(self._cache, entry / "routine.so", constants, len(routine.results))

    def _examples(self) -> list[Tensor]:
        specs, device = self._routine.arguments.values(), self._routine.device
        return list(inductor.fake_examples(lambda: [spec.empty(device) for spec in specs]))

    def _build(self, folder: Path) -> None:
        library, constants = inductor.compile_library(to_module(self._graph), self._examples())
        shutil.copy(library, folder / "routine.so")
        torch.save(constants, folder / "constants.pt")
