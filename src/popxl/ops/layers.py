"""Products, norms and softmax."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from popxl import dtypes
from popxl.context import gir
from popxl.ops.float8 import scaled_product
from popxl.ops.utils import add_op, check_same_type, emit, results_of
from popxl.tensor import Tensor
from tremula.ops.normalization import strided_group_norm


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """Like ``numpy.matmul``. Sums are kept in float32, whatever ``partials_type`` allows."""
    if partials_type not in (None, dtypes.float16, dtypes.float32):
        raise ValueError(f"partials_type {partials_type} is not valid, must be float16 or float32")
    if (default := gir()._pb_ir.options.partialsTypeMatMuls).lower() not in ("", "float", "half"):
        raise ValueError(f"partialsTypeMatMuls {default!r} is not valid, must be 'float' or 'half'")
    check_same_type("MatMul", lhs, rhs)
    if getattr(lhs, "dtype", None) in (dtypes.float8_143, dtypes.float8_152):
        raise TypeError("A product of 8-bit floats needs a scale. Use matmul_pow2scaled.")
    types = [output_type] if output_type else None
    op = add_op("MatMul", torch.matmul, {"lhs": lhs, "rhs": rhs}, types)
    op.setAvailableMemoryProportion(available_memory_proportion)
    return results_of(op)[0]


def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Tensor:
    """``lhs @ rhs * 2**log2_scale`` of 8-bit floats, in float16."""
    result = scaled_product("MatMul", torch.matmul, lhs, rhs, log2_scale)
    result._pb_tensor.producer.setAvailableMemoryProportion(available_memory_proportion)  # type: ignore[union-attr]
    return result


def softmax(t: Tensor, axis: int) -> Tensor:
    """Over ``axis`` and all the axes after it together, as on an IPU."""

    def function(x: torch.Tensor) -> torch.Tensor:
        x = x if x.is_floating_point() else x.float()
        rows = x.flatten(axis)
        return rows.softmax(-1) if rows.shape == x.shape else rows.softmax(-1).reshape(x.shape)

    return emit("Softmax", function, {"t": t})


class _Normalise(torch.autograd.Function):
    """As in PopART, the gradient reads flat statistics, and does not read the bias."""

    @staticmethod
    def forward(context: Any, groups: int, eps: float, x: Any, weight: Any, bias: Any) -> Any:
        if x.dim() == 2 and groups == 1:
            context.sizes = None
            y, *statistics = torch.native_layer_norm(x, x.shape[1:], weight, bias, eps)
        else:
            context.sizes = sizes = x.shape[0], x.shape[1], math.prod(x.shape[2:]), groups
            y, *statistics = torch.native_group_norm(x.contiguous(), weight, bias, *sizes, eps)
        statistics = [each.flatten() for each in statistics]
        context.save_for_backward(x, weight, *statistics)
        context.mark_non_differentiable(*statistics)
        return y, *statistics

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor, *_: torch.Tensor) -> Any:
        (x, weight, *flat), wanted = context.saved_tensors, context.needs_input_grad[2:]
        statistics = [each.view(len(x), -1) for each in flat]
        if context.sizes is None:  # The weight stands in for the bias, whose shape alone matters.
            found = torch.ops.aten.native_layer_norm_backward(
                gradient, x, x.shape[1:], *statistics, weight, weight, wanted
            )
        else:
            found = torch.ops.aten.native_group_norm_backward(
                gradient.contiguous(), x.contiguous(), *statistics, weight, *context.sizes, wanted
            )
        return None, None, *found


def group_norm(
    t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5
) -> Tensor:
    """Of ``[batch, channel, ...]``, with a weight and a bias for each channel."""
    options = gir()._pb_ir.options

    def function(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, ...]:
        w, b = (y.flatten().to(x.dtype) if y.dim() != 1 else y.to(x.dtype) for y in (w, b))
        normal, *statistics = _Normalise.apply(num_groups, eps, x, w, b)
        if options.groupNormStridedChannelGrouping and num_groups > 1:
            normal = strided_group_norm(x, num_groups, w, b, eps)
        return normal, *statistics

    inputs = {"t": t, "weight": weight, "bias": bias}
    return results_of(
        add_op("GroupNorm", function, inputs, [getattr(t, "dtype", dtypes.float32)] * 3)
    )[0]


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """``group_norm`` with one group: give it ``[rows, features]``."""
    return group_norm(t, weight, bias, 1, eps)


def batch_norm_inference(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    """With the given statistics, which it does not change."""

    def function(x: torch.Tensor, *channels: torch.Tensor) -> torch.Tensor:
        weight, shift, *statistics = (y.flatten().to(x.dtype) for y in channels)
        centre, variance = (y.detach() for y in statistics)
        return F.batch_norm(x, centre, variance, weight, shift, eps=epsilon)

    return emit(
        "BatchNorm", function, {"t": t, "scale": scale, "bias": bias, "mean": mean, "var": var}
    )
