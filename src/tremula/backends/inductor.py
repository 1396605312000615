"""Compiles a routine with Inductor: to C++ for a CPU, and to Triton for a GPU."""

import contextlib
import functools
import inspect
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, fx

from tremula import __version__, toolchain
from tremula._torch import inductor, inductor_patches, versions
from tremula.backends import flat
from tremula.backends.inductor_faults import known_faults
from tremula.backends.module import Kernel, let_views_copy, to_fx
from tremula.backends.native import NativeKernel
from tremula.backends.portable import PortableGraph
from tremula.cache import Cache, digest
from tremula.transforms.routine import Routine


@functools.cache
def _generators() -> list[str]:
    """Our sources that shape compiled code."""
    modules = (inductor, inductor_patches, versions, flat)
    return [Path(__file__).read_text(), flat.HEADER.read_text(), *map(inspect.getsource, modules)]


def _target(device: torch.device) -> tuple[object, ...]:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device), torch.version.cuda
    return torch.backends.cpu.get_cpu_capability(), toolchain.compiler_version()


@dataclass(frozen=True)
class Compilation:
    """All that goes into one routine's code. It is pickled, and a worker calls ``build``."""

    graph: PortableGraph
    may_flatten: bool
    threads: int
    default_dtype: torch.dtype
    cache: Cache

    @classmethod
    def of(cls, routine: Routine, cache: Cache, kept: Collection[str] = ()) -> "Compilation":
        """The operators named in ``kept`` are left to PyTorch."""
        routine = routine.for_inductor
        graph, kept = to_fx(routine), {*kept, *known_faults(routine.graph.nodes)}
        let_views_copy(graph)
        small = not routine.results and not kept and flat.is_small(graph)
        portable = PortableGraph.of(graph, [*routine.arguments.values()], routine.device, kept)
        return cls(portable, small, torch.get_num_threads(), torch.get_default_dtype(), cache)

    @functools.cached_property
    def key(self) -> str:
        settings = (self.may_flatten, self.threads, self.default_dtype, _target(self.graph.device))
        return digest(__version__, _generators(), settings, self.graph)

    def load(self) -> Kernel | None:
        """The code, if the cache has it."""
        entry = self.cache.get(self.key)
        if entry is None:
            return None
        if (entry / "routine.bin").exists():
            function = inductor.load_artifact(entry / "routine.bin")
            return lambda arguments: function(*arguments)
        constants, arena = torch.load(entry / "constants.pt", weights_only=True)
        results = len(self.graph.results)
        return NativeKernel(self.cache, entry / "routine.so", constants, arena, results)

    def build(self) -> None:
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.default_dtype)
        if self.graph.device.type == "cpu":
            self.cache.get_or_build(self.key, self._build_library)
            self.load()  # Builds the interpreter too.
        else:
            self.cache.get_or_build(self.key, self._build_artifact)

    def _build_artifact(self, folder: Path) -> None:
        inductor.save_artifact(*self._job(), folder / "routine.bin")

    def _build_library(self, folder: Path) -> None:
        library, constants, arena = self._flat() or (*inductor.compile_library(*self._job()), None)
        shutil.copy(library, folder / "routine.so")
        torch.save((constants, arena), folder / "constants.pt")

    def _flat(self) -> tuple[Path, list[Tensor], int] | None:
        if not self.may_flatten:
            return None
        try:
            with contextlib.suppress(flat.NotFlat):
                generated = inductor.generate(*self._job())
                source, arena = flat.translate(generated, self.graph.arguments)
                return inductor.compile_source(source), list(generated.constants.values()), arena
        except (AttributeError, ImportError, NameError, TypeError, ValueError) as error:
            toolchain.warn_once(
                f"Inductor has changed in a way that Tremula does not know ({error!r}).",
                "Small models run more slowly than they could. Please report this.",
            )
        return None

    def _job(self) -> tuple[fx.GraphModule, list[Tensor]]:
        """Made anew each time, since Inductor changes the graph that it is given."""
        specs, device = self.graph.arguments, self.graph.device
        examples = inductor.fake_examples(lambda: [spec.empty(device) for spec in specs])
        return self.graph.module(), list(examples)
