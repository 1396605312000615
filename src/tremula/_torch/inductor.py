"""Inductor's entry points, and the C calling convention of what it builds."""

import ast
import contextlib
import gc
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

from tremula._torch import inductor_patches, versions

ENTRY_SYMBOL = "_Z19inductor_entry_implPP16AtenTensorOpaqueS1_"
"""``void inductor_entry_impl(AtenTensorHandle* inputs, AtenTensorHandle* outputs)``"""

to_handles = versions.for_compiled_code("_C._aoti.unsafe_alloc_void_ptrs_from_tensors")
from_handles = versions.for_compiled_code("_C._aoti.alloc_tensors_by_stealing_from_void_ptrs")

SETTINGS = {
    "emulate_precision_casts": True,  # An explicit cast to half must round.
    "assert_indirect_indexing": False,  # The engine has made every index safe.
    "size_asserts": False,
    "alignment_asserts": False,
    "comprehensive_padding": False,  # Routines agree on strides beforehand.
    "layout_optimization": False,  # Lowering has chosen the layouts.
}
GPU_SETTINGS = {
    "deterministic": True,  # Or each process would time its kernels, and round in its own way.
    "triton.autotune_at_compile_time": False,  # It would take the memory that training needs.
}
CPU_SETTINGS = {
    "cpp.min_chunk_size": 8192,  # Elements that a thread needs, to be worth waking.
    "cpp.descriptive_names": False,
    "pattern_matcher": False,  # It would undo our rewrites of products.
    "graph_partition": False,
    "fx_graph_cache": False,  # We have a cache of our own.
    "compile_threads": 1,
}


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Compiling makes millions of objects that live on, which the collector would keep scanning."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def work_in(folder: Path) -> None:
    """Keep this process's code out of Inductor's own cache, which trusts whatever it finds.

    Only the tests of the compiler, and precompiled headers, stay there.
    """
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    with contextlib.suppress(Exception):  # Compiling meets the same error, and reports it.
        pick_vec_isa()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")


def despite_a_damaged_header(build: Callable[[], None]) -> None:
    from torch._inductor import config, utils

    try:
        build()
    except Exception as error:
        if not re.search(r"precompiled header|PCH|\.[gp]ch", str(error)):
            raise
        utils.clear_caches()
        with config.patch(cpp_cache_precompile_headers=False):
            build()


def describe(error: Exception) -> str:
    """In one line. Inductor wraps errors, and a compiler's message is far down."""
    error = getattr(error, "inner_exception", error)
    lines = str(error).strip().splitlines() or [""]
    line = next((line for line in lines if "error: " in line), lines[0])
    targets = (f", in {line.split()[-1]}" for line in lines if line.startswith("  target: "))
    return f"{type(error).__name__}: {line[-300:]}{next(targets, '')}"


@contextlib.contextmanager
def _compiling(module: fx.GraphModule, examples: Sequence[Tensor]) -> Iterator[None]:
    # Building for a CPU would otherwise warn that there is no CUDA runtime.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    for node, example in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
        node.meta["val"] = example
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        warnings.catch_warnings(),
        _rare_collections(),
        inductor_patches.applied(),
    ):
        warnings.simplefilter("ignore")  # About the graph, which the user did not write.
        yield


def fake_examples(make: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with torch.inference_mode(False), FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True):
        return make()


def save_artifact(module: fx.GraphModule, examples: Sequence[Tensor], path: Path) -> None:
    """For a GPU: the kernels, and the Python that launches them, in one file."""
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._inductor import standalone_compile

    options = {"config_patches": SETTINGS | GPU_SETTINGS}
    with _compiling(module, examples), tracing(TracingContext(detect_fake_mode(examples))):
        artifact = standalone_compile(
            module, [*examples], dynamic_shapes="from_tracing_context", options=options
        )
    artifact.save(path=str(path), format="binary")


def load_artifact(path: Path) -> Callable[..., Any]:
    from torch._inductor import CompiledArtifact

    return CompiledArtifact.load(path=str(path), format="binary")


def _compile_for_cpu(
    module: fx.GraphModule, examples: Sequence[Tensor], settings: dict[str, Any]
) -> Any:
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    graphs = []

    def inner_compile(graph: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        if len(inputs) != len(examples):
            raise RuntimeError("Inductor changed the routine's arguments")
        graphs.append(compile_fx_inner(graph, inputs, **options))
        return graphs[-1]

    settings = SETTINGS | CPU_SETTINGS | settings
    with _compiling(module, examples), autograd_config.patch(enable_autograd_cache=False):
        compile_fx(module, [*examples], inner_compile=inner_compile, config_patches=settings)
    (graph,) = graphs
    return graph


def compile_library(
    module: fx.GraphModule, examples: Sequence[Tensor]
) -> tuple[Path, list[Tensor]]:
    """For a CPU: a shared library, and the constants to pass after the module's arguments."""
    settings = {"cpp_wrapper": True, "cpp_wrapper_build_separate": True}
    graph = _compile_for_cpu(module, examples, settings)
    wrapper = sys.modules[graph.current_callable.__module__]
    library = Path(wrapper.inductor_entry.__self__.__file__)
    return library, list((graph.constants or {}).values())


@dataclass(frozen=True)
class Generated:
    """Inductor's code for a CPU, before anything is compiled."""

    kernels: dict[str, tuple[list[str], str]]
    """By name: the C types of the arguments, and the source."""
    constants: dict[str, Tensor]
    _wrapper: ast.FunctionDef

    @property
    def operators(self) -> set[str]:
        """What the wrapper calls besides its kernels and its helpers: operators and methods."""
        calls = (node.func for node in ast.walk(self._wrapper) if isinstance(node, ast.Call))
        return {ast.unparse(f) for f in calls if isinstance(f, ast.Attribute)} - {"args.clear"}

    def run(self, names: dict[str, Any], arguments: list[Any]) -> None:
        """Run the Python function that calls the kernels, with ``names`` as all its globals."""
        scope = dict(names)
        exec(compile(ast.Module([self._wrapper], []), "<wrapper>", "exec"), scope)
        scope["call"](arguments)


class _Generated(BaseException):
    """Carries the code out of Inductor, past its handlers for errors."""


def _stop_at_code(lowering: Any) -> None:
    raise _Generated(lowering.codegen()[0].value, lowering.constants)


def generate(module: fx.GraphModule, examples: Sequence[Tensor]) -> Generated:
    """For one thread."""
    from torch._inductor.graph import GraphLowering

    try:
        with mock.patch.object(GraphLowering, "compile_to_module", _stop_at_code):
            graph = _compile_for_cpu(module, examples, {"cpp_wrapper": False, "cpp.threads": 1})
        if hasattr(graph, "current_callable"):
            raise AttributeError("GraphLowering.compile_to_module is no longer called")
        code, constants = "def call(args): pass", {}  # Inductor found nothing to do.
    except _Generated as generated:
        code, constants = generated.args
    statements, kernels = ast.parse(code).body, {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "cpp_pybinding"), args)):
                kinds, source = map(ast.literal_eval, args)
                source = re.sub(r'extern "C"\s+void\s+kernel\(', f"static void {name}(", source)
                kernels[name] = (kinds, source)
    (wrapper,) = (s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "call")
    return Generated(kernels, dict(constants), wrapper)


def compile_source(source: str) -> Path:
    """A shared library, built with the flags and the header that Inductor's kernels have."""
    from torch._inductor import codecache

    class Library(codecache.CppCodeCache):
        cpp_compile_command_flags = codecache.CppPythonBindingsCodeCache.cpp_compile_command_flags
        _get_uncompiled_header = staticmethod(codecache._get_cpp_prefix_header)

    options = versions.accepted(Library.load_async, needs_vec_isa=True)
    return Path(Library.load(source, **options)._name)
