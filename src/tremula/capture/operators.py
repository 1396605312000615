"""Operators that are recorded in another form than they were called in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tremula._torch.tracing import map_tensors
from tremula.graph import tensors_in
from tremula.ops import primitives

aten = torch.ops.aten
Record = Callable[..., Any]

_PROMOTING = {
    *(aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.addmv, aten.addbmm, aten.baddbmm),
    *(aten.lerp, aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.binary_cross_entropy),
    *(aten.grid_sampler_2d, aten._cdist_forward, aten.linalg_cross),
}
"""Half and float operands meet in float."""

_FOLLOWING_FIRST = {
    *(aten.convolution, aten.native_group_norm, aten.native_layer_norm, aten._prelu_kernel),
    *(aten.nll_loss_forward, aten.nll_loss2d_forward, aten.index_put, aten.index_put_),
    *(aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_),
    *(aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_),
    *(aten.scatter_reduce, aten.scatter_reduce_),
}
"""Other floating-point operands take the first one's type."""

_LONG_INDEX = {
    **dict.fromkeys((aten.nll_loss_forward, aten.nll_loss2d_forward, aten.take), 1),
    **dict.fromkeys((aten.gather, aten.index_copy, aten.index_copy_), 2),
    **dict.fromkeys((aten.index_fill, aten.index_fill_, aten.scatter, aten.scatter_), 2),
    **dict.fromkeys((aten.scatter_add, aten.scatter_add_), 2),
    **dict.fromkeys((aten.scatter_reduce, aten.scatter_reduce_), 2),
}
"""The position of an index that ATen, or its derivative, wants as int64."""


def _cast(record: Record, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else record(aten._to_copy.default, tensor, dtype=dtype)


def harmonize(record: Record, op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Cast operands whose types an IPU accepts together, but ATen does not."""
    family = op.overloadpacket
    if family in _LONG_INDEX:
        at = _LONG_INDEX[family]
        if args[at].dtype == torch.int32:
            args = (*args[:at], _cast(record, args[at], torch.int64), *args[at + 1 :])
    if family not in _PROMOTING and family not in _FOLLOWING_FIRST:
        return args
    dtypes = [tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()]
    if len(set(dtypes)) < 2:
        return args
    dtype = functools.reduce(torch.promote_types, dtypes) if family in _PROMOTING else dtypes[0]
    return map_tensors(lambda t: _cast(record, t, dtype) if t.is_floating_point() else t, args)


def _batch_norm(
    record: Record,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """ATen updates the running statistics without saying so. Spell the update out."""
    if not training:
        operands = (weight, bias, running_mean, running_var)
        dtype = functools.reduce(torch.promote_types, [t.dtype for t in tensors_in((x, operands))])
        operands = map_tensors(lambda tensor: _cast(record, tensor, dtype), operands)
        return record(aten.native_batch_norm.default, x, *operands, False, momentum, eps)
    y, mean, variance = record(primitives.batch_norm.default, x, weight, bias, eps)
    count = x.numel() // x.shape[1]
    unbiased = record(aten.mul.Tensor, variance, count / max(count - 1, 1))
    for running, batch in ((running_mean, mean), (running_var, unbiased)):
        if running is not None:
            batch = _cast(record, record(aten.detach.default, batch), running.dtype)
            record(aten.lerp_.Scalar, running, batch, momentum)
    return y, mean, variance


REPLACEMENTS: dict[Any, Callable[..., Any]] = {aten.native_batch_norm.default: _batch_norm}
