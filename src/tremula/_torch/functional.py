"""PyTorch's functionalisation, vectorisation and autograd, as the engine uses them."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

from tremula._torch.retracing import replay
from tremula._torch.tracing import CPU, Tracer
from tremula.errors import CaptureError
from tremula.graph import Graph, Key, ancestors, call, is_view

PACK, UNPACK = torch._pack_padded_sequence, torch._pad_packed_sequence
"""What ``pack_padded_sequence`` and ``pad_packed_sequence`` call."""


def is_in_place(node: fx.Node) -> bool:
    op: Any = node.target
    return op is not operator.getitem and op._schema.is_mutable


def functionalize(graph: Graph, device: torch.device = CPU) -> Graph:
    """Remove in-place operators. A changed input becomes an output with the same key."""
    if not any(map(is_in_place, graph.nodes)):
        return graph.extract(graph.outputs)
    tracer = Tracer(device)

    def load(key: Key) -> Tensor:
        if key in graph.constants:
            return tracer.constant(graph.constants[key])
        return tracer.input(key, graph.inputs[key].meta["spec"])

    def apply(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.target is torch.ops.aten.resize_.default:
            return _resized(node, *args, **kwargs)
        return call(node, args, kwargs)

    with tracer.active(gradients=False):
        wrapped = {key: torch._to_functional_tensor(load(key)) for key in graph.inputs}
        torch._enable_functionalization(reapply_views=True)
        try:
            results = replay(graph, tracer, wrapped.__getitem__, apply)
            changed = torch._functionalize_has_data_mutation  # type: ignore[attr-defined]
            results |= {key: tensor for key, tensor in wrapped.items() if changed(tensor)}
            for tensor in results.values():
                torch._sync(tensor)
        finally:
            torch._disable_functionalization()
        return tracer.finish({k: torch._from_functional_tensor(t) for k, t in results.items()})


def _resized(node: fx.Node, x: Tensor, size: list[int], **options: Any) -> Tensor:
    """Functionalisation cannot make a scalar, nor enlarge a view, as a factory's result is."""
    if not size:
        return _resized(node, x, [1]).view(())
    sources = ancestors(node.all_input_nodes, lambda n: is_view(n) or n.target is node.target)
    if not x.untyped_storage().nbytes() and all(n.op != "placeholder" for n in sources):
        return torch.empty(size, dtype=x.dtype, device=x.device, **options)
    try:
        return x.resize_(size, **options)
    except RuntimeError as error:
        raise CaptureError(
            f"A compiled model cannot resize_() this tensor to {size} ({error}). Make a new one.",
            getattr(node.meta["note"], "source", None),
        ) from None


def vectorize(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """``vmap`` over the first axes. Raises RuntimeError where PyTorch would loop instead."""
    enabled = _functorch._is_vmap_fallback_enabled()  # type: ignore[attr-defined]
    _functorch._set_vmap_fallback_enabled(False)  # type: ignore[attr-defined]
    try:
        return torch.vmap(function)(*tensors)
    finally:
        _functorch._set_vmap_fallback_enabled(enabled)  # type: ignore[attr-defined]


def ctc_kernels(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """Each sequence's CTC loss, and its gradient."""
    operands = (log_probs, targets, input_lengths.tolist(), target_lengths.tolist())
    losses, table = torch.ops.aten._ctc_loss.default(*operands, blank, zero_infinity)
    gradient = torch.ops.aten._ctc_loss_backward.default(
        torch.ones_like(losses), *operands, losses, table, blank, zero_infinity
    )
    return losses, gradient.contiguous()


def bind_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, with defaults."""
    return {
        argument.name: (
            args[position]
            if position < len(args)
            else kwargs.get(argument.name, argument.default_value)
        )
        for position, argument in enumerate(op._schema.arguments)
    }


def transforms_are_active() -> bool:
    """Whether the caller runs under ``torch.func``, or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


class RecordedFunction(torch.autograd.Function):
    """Its forward method records a differentiable operator, so it needs no gradient rule.

    Its backward method serves only a model that takes gradients itself.
    """


def is_custom_function(grad_fn: Any) -> bool:
    """Whether an autograd node belongs to a custom Function, in Python or in C++."""
    if isinstance(grad_fn, BackwardCFunction):
        return not issubclass(grad_fn._forward_cls, RecordedFunction)  # type: ignore[attr-defined]
    return type(grad_fn).__name__ == "CppFunction" and "CppNode" in grad_fn.name()


def custom_backward(grad_fn: Any, gradients: Mapping[int, Tensor]) -> list[Tensor | None]:
    """Run a custom Function's backward method, given some outputs' gradients by position.

    Returns the gradients of the inputs that need one.
    """
    filled = [
        gradients[index] if index in gradients else torch.zeros(output.shape, dtype=output.dtype)
        for index, output in enumerate(grad_fn._input_metadata)
    ]
    needed: Sequence[bool]
    if isinstance(grad_fn, BackwardCFunction):
        results, needed = grad_fn.apply(*filled), grad_fn.needs_input_grad
    else:
        results, needed = grad_fn(*filled), [node is not None for node, _ in grad_fn.next_functions]
    results = results if isinstance(results, tuple | list) else (results,)
    if len(results) < len(needed):
        raise RuntimeError(
            f"function {grad_fn.name()} returned an incorrect number of gradients "
            f"(expected {len(needed)}, got {len(results)})"
        )
    return list(itertools.compress(results, needed))


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((tensor._backward_hooks or {}).values())


_SCATTERS = (
    *("index_put", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce", "masked_scatter"),
)


@functools.cache
def in_place_variant(op: Any) -> Any:
    """``add_`` for ``add``, and so on for element-wise operators and scatters, or else None."""
    if getattr(op, "namespace", None) != "aten":
        return None
    if torch.Tag.pointwise not in op.tags and op._opname not in _SCATTERS:
        return None
    family = getattr(torch.ops.aten, op._opname + "_", None)
    variant = getattr(family, op._overloadname, None)
    if variant is None:
        return None
    names = [[argument.name for argument in o._schema.arguments] for o in (op, variant)]
    return variant if names[0] == names[1] and names[0][0] == "self" else None


@contextlib.contextmanager
def without_autograd() -> Iterator[None]:
    """For running routines: no gradients, no autocast, and none of their bookkeeping."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


is_profiling = torch._C._autograd._profiler_enabled
"""Whether PyTorch's profiler is recording."""
