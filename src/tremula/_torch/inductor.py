"""Inductor's entry points, and the C calling convention of what it builds."""

import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

ENTRY_SYMBOL = "_Z19inductor_entry_implPP16AtenTensorOpaqueS1_"
"""``void inductor_entry_impl(AtenTensorHandle* inputs, AtenTensorHandle* outputs)``"""

to_handles: Callable[[list[Tensor]], list[Any]] = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
from_handles: Callable[[list[Any]], list[Tensor]] = (
    torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
)

SETTINGS = {
    "emulate_precision_casts": True,  # An explicit cast to half must round.
    "assert_indirect_indexing": False,  # The engine has made every index safe.
    "size_asserts": False,
    "alignment_asserts": False,
    "comprehensive_padding": False,  # Routines agree on strides beforehand.
    "layout_optimization": False,  # Lowering has chosen the layouts.
}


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


def compile_library(
    module: fx.GraphModule, examples: Sequence[Tensor]
) -> tuple[Path, list[Tensor]]:
    """For a CPU: a shared library, and the constants to pass after the module's arguments."""
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx_inner

    graphs = []

    def inner_compile(graph: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        if len(inputs) != len(examples):
            raise RuntimeError("Inductor changed the routine's arguments")
        graphs.append(compile_fx_inner(graph, inputs, **options))
        return graphs[-1]

    settings = SETTINGS | {"cpp_wrapper": True, "fx_graph_cache": False, "compile_threads": 1}
    with autograd_config.patch(enable_autograd_cache=False):
        _compile(module, examples, inner_compile=inner_compile, config_patches=settings)
    (graph,) = graphs
    wrapper = sys.modules[graph.current_callable.__module__]
    library = Path(wrapper.inductor_entry.__self__.__file__)
    return library, list((graph.constants or {}).values())
