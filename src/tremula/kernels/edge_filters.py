"""Messages weighted by a two-layer network of each edge's features, with no row for each edge."""

from typing import Any

import torch
from torch import Tensor

from tremula.kernels.library import Library, kernel_operator
from tremula.kernels.messages import sort_edges

aten = torch.ops.aten
LIBRARY = Library("edge_filters.cpp")
ACTIVATIONS = (aten.softplus.default, aten.relu.default, aten.silu.default, aten.tanh.default)
"""In the kernel's order."""
_OPERANDS = (
    "Tensor starts, Tensor order, Tensor others, int activation, float shift, Tensor features, "
    "Tensor first, Tensor? first_bias, Tensor second, Tensor? second_bias, Tensor? scales, "
    "Tensor rows"
)


def _arguments(*operands: Any) -> list[Any]:
    """Those that both kernels begin with. The first is the number of threads."""
    dense = [x.contiguous() if isinstance(x, Tensor) else x for x in operands]
    starts, order, _, _, _, _, first, _, second, *_ = dense
    work = len(order) * (first.numel() + second.numel())
    parts = max(min(torch.get_num_threads(), work >> 18), 1)
    return [parts, len(starts) - 1, *dense[:3], len(first), *second.shape, *dense[3:]]


@kernel_operator(f"({_OPERANDS}) -> Tensor")
def filter_sum(starts: Tensor, *operands: Any) -> Tensor:
    rows = operands[-1]
    sums = rows.new_empty(len(starts) - 1, rows.shape[1])
    LIBRARY.filter_sum(*_arguments(starts, *operands), sums)
    return sums


@kernel_operator(
    f"(bool of_features, bool of_scales, {_OPERANDS}, Tensor gradients) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def filter_sum_backward(of_features: bool, of_scales: bool, *operands: Any) -> tuple[Tensor, ...]:
    """The gradients of rows, each layer with its bias as a last row, features and scales."""
    features, first, _, second, _, _, rows, _ = operands[5:]
    parts, *_ = arguments = _arguments(*operands)
    d_rows = rows.new_empty(rows.shape)
    layers = [rows.new_zeros(parts, len(x) + 1, x.shape[1]) for x in (first, second)]
    d_features = rows.new_empty(len(features) * of_features, len(first))
    d_scales = rows.new_empty(len(features) * of_scales)
    wanted = d_features if of_features else None, d_scales if of_scales else None
    LIBRARY.filter_sum_backward(*arguments, d_rows, *layers, *wanted)
    return d_rows, *(x.sum(0) for x in layers), d_features, d_scales


class FilteredMessages(torch.autograd.Function):
    """``apply(sources, targets, nodes, activation, shift, *tensors)``, as in ``_OPERANDS``."""

    @staticmethod
    def forward(context: Any, sources: Tensor, targets: Tensor, nodes: int, *rest: Any) -> Tensor:
        context.form = rest[:2]
        context.save_for_backward(sources, targets, *rest[2:])
        return filter_sum(*sort_edges(targets, nodes), sources, *rest)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sources, targets, *tensors = context.saved_tensors
        needed = context.needs_input_grad[5:]
        edges = (*sort_edges(sources, len(tensors[-1])), targets)
        rows, first, second, features, scales = filter_sum_backward(
            needed[0], needed[5], *edges, *context.form, *tensors, gradient
        )
        found = features, first[:-1], first[-1], second[:-1], second[-1], scales, rows
        return *[None] * 5, *(
            x if wanted else None for x, wanted in zip(found, needed, strict=True)
        )
