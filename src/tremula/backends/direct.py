"""Runs a routine's operators one by one. It starts at once, and needs no compiler."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch.functional import in_place_variant, is_profiling
from tremula._torch.tracing import collector_paused
from tremula.backends.module import Kernel, let_views_copy, to_fx, to_kernel
from tremula.backends.order import free_early, write_early
from tremula.backends.reuse import reuse_memory
from tremula.backends.views import shorten_views
from tremula.kernels.elementwise.passes import Pass, fused_pass
from tremula.kernels.library import IMPLEMENTATIONS
from tremula.kernels.rows import results
from tremula.transforms.routine import Routine

_PASSED = ("value", "stash", "cut", "cotangent")


@collector_paused()
def build(routine: Routine) -> Kernel:
    graph = to_fx(routine)
    free_early(graph)
    overwritten = reuse_memory(graph)
    write_early(graph)
    for node in graph.nodes:
        if node.target is fused_pass:
            _bind_pass(node, overwritten)
        elif node.target in IMPLEMENTATIONS:
            node.target = _undispatched(node.target, IMPLEMENTATIONS[node.target])
        elif node in overwritten:
            node.target = in_place_variant(node.target) or node.target
    let_views_copy(graph)
    shorten_views(graph)
    return to_kernel(graph, any(key.kind in _PASSED for key in routine.arguments))


def _bind_pass(node: fx.Node, overwritten: Mapping[fx.Node, fx.Node]) -> None:
    inputs, text = node.args
    assert isinstance(inputs, list)
    reused = {
        position: inputs.index(overwritten[result])
        for position, result in results(node).items()
        if result in overwritten
    }
    run = Pass.of(str(text)).bind(reused)

    def recorded(*operands: Tensor) -> list[Tensor]:
        with torch.profiler.record_function(fused_pass.name()):
            return run(*operands)

    node.target, node.args = _undispatched(recorded, run), tuple(inputs)


def _undispatched(profiled: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The dispatcher takes longer than a small kernel does, but profiles come from it."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return (profiled if is_profiling() else function)(*args, **kwargs)

    return kernel
