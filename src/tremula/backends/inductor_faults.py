"""The operators that Inductor gets wrong, or may. ``tests/test_sweep`` finds them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tremula.graph import family_of, is_pointwise, is_view
from tremula.kernels.rows import arguments

aten = torch.ops.aten


def _has_other_scales(a: dict[str, Any]) -> bool:
    axes = zip((a["scales_h"], a["scales_w"]), a["input_size"][2:], a["output_size"], strict=True)
    return any(scale and scale * size != result for scale, size, result in axes)


_FAULTY: dict[Any, Callable[[dict[str, Any]], bool]] = {
    # A window that overhangs the input is divided by its full size.
    **dict.fromkeys((aten.avg_pool2d_backward, aten.avg_pool3d_backward), lambda a: a["ceil_mode"]),
    # It goes by the sizes, and ignores the scale.
    aten.upsample_nearest2d_backward: _has_other_scales,
    # They read a view from the start of its memory.
    **dict.fromkeys((aten.resize, aten.resize_as), lambda a: True),
}

_COMMON = {
    *(aten.mm, aten.bmm, aten.addmm, aten.convolution, aten.convolution_backward),
    *(aten.sum, aten.mean, aten.amax, aten.cat, aten.stack, aten._to_copy, aten.copy_),
    *(aten.full, aten.zeros, aten.ones, aten.arange, aten.scalar_tensor, aten.empty),
    *(aten.full_like, aten.zeros_like, aten.ones_like, aten.new_zeros, aten.empty_like),
    *(aten.slice_backward, aten.select_backward, aten._softmax, aten._softmax_backward_data),
    *(aten._log_softmax, aten._log_softmax_backward_data),
}


def known_faults(nodes: tuple[fx.Node, ...]) -> set[str]:
    faulty = (n for n in nodes if family_of(n) in _FAULTY and _FAULTY[family_of(n)](arguments(n)))
    return {str(node.target) for node in faulty}


def suspects(nodes: tuple[fx.Node, ...]) -> set[str]:
    """Where to look for an unknown fault: not in the operators that nearly every model has."""
    return {
        str(node.target)
        for node in nodes
        if getattr(node.target, "namespace", None) == "aten"
        and family_of(node) not in _COMMON
        and not is_pointwise(node)
        and not is_view(node)
    }
