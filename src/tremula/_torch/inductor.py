"""Inductor's entry points, and the C calling convention of what it builds."""

import ast
import contextlib
import gc
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch import versions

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


def _compile(module: fx.GraphModule, examples: Sequence[Tensor], **options: Any) -> Any:
    from torch._inductor.compile_fx import compile_fx

    # Building for a CPU would otherwise warn that there is no CUDA runtime.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    # Inductor prefers a node's own example, and ours belong to another fake mode.
    for node in module.graph.nodes:
        node.meta = {}
    for node, example in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
        node.meta["val"] = example
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        warnings.catch_warnings(),
        _rare_collections(),
        versions.compiling(),
    ):
        warnings.simplefilter("ignore")  # About the graph, which the user did not write.
        return compile_fx(module, list(examples), **options)


def fake_examples(make: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with torch.inference_mode(False), FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True):
        return make()


def compile_callable(module: fx.GraphModule, examples: Sequence[Tensor]) -> Callable[..., Any]:
    """For a GPU. Inductor keeps the result in its own cache."""
    return _compile(module, examples, config_patches=SETTINGS)


def _compile_for_cpu(
    module: fx.GraphModule, examples: Sequence[Tensor], settings: dict[str, Any]
) -> Any:
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx_inner

    graphs = []

    def inner_compile(graph: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        if len(inputs) != len(examples):
            raise RuntimeError("Inductor changed the routine's arguments")
        graphs.append(compile_fx_inner(graph, inputs, **options))
        return graphs[-1]

    settings = SETTINGS | CPU_SETTINGS | settings
    with autograd_config.patch(enable_autograd_cache=False):
        _compile(module, examples, inner_compile=inner_compile, config_patches=settings)
    (graph,) = graphs
    return graph


def compile_library(
    module: fx.GraphModule, examples: Sequence[Tensor]
) -> tuple[Path, list[Tensor]]:
    """For a CPU: a shared library, and the constants to pass after the module's arguments."""
    graph = _compile_for_cpu(
        module, examples, {"cpp_wrapper": True, "cpp_wrapper_build_separate": True}
    )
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

    def run(self, names: dict[str, Any], arguments: list[Any]) -> None:
        """Run the Python function that calls the kernels, with ``names`` as all its globals."""
        scope = dict(names)
        exec(compile(ast.Module([self._wrapper], []), "<wrapper>", "exec"), scope)
        scope["call"](arguments)


class _Generated(BaseException):
    """Carries the code out of Inductor, past its handlers for errors."""


@contextlib.contextmanager
def _stopping_at_code() -> Iterator[None]:
    from torch._inductor.graph import GraphLowering

    def stop(lowering: Any) -> None:
        raise _Generated(lowering.codegen()[0].value, lowering.constants)

    original, GraphLowering.compile_to_module = GraphLowering.compile_to_module, stop  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        GraphLowering.compile_to_module = original  # type: ignore[method-assign]


def generate(module: fx.GraphModule, examples: Sequence[Tensor]) -> Generated:
    """For one thread."""
    try:
        with _stopping_at_code():
            _compile_for_cpu(module, examples, {"cpp_wrapper": False, "cpp.threads": 1})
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
