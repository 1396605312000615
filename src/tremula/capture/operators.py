"""Operators that are recorded in another form than they were called in."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula._torch.tracing import argument_names, map_tensors, mutated_arguments
from tremula.graph import tensors_in
from tremula.ops import primitives

aten = torch.ops.aten
Record = Callable[..., Any]

_PRODUCTS = {
    *(aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.addmv, aten.addbmm, aten.baddbmm),
    *(aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.binary_cross_entropy),
}
"""Operands of any types meet in the widest."""

_ASSIGNMENTS = {
    *(aten.index_put, aten.index_put_, aten.index_add, aten.index_add_),
    *(aten.index_copy, aten.index_copy_, aten.masked_scatter, aten.masked_scatter_),
    *(aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_),
    *(aten.scatter_reduce, aten.scatter_reduce_, aten.index_reduce, aten.index_reduce_),
    *(aten.slice_scatter, aten.select_scatter, aten.put, aten.put_),
}
"""Operands of any types take the first one's."""

_LAYERS = {
    *(aten.convolution, aten.native_group_norm, aten.native_layer_norm, aten._prelu_kernel),
    *(aten.nll_loss_forward, aten.nll_loss2d_forward),
}
"""Weights take the input's type."""

_STRICT_POINTWISE = {aten.lerp, aten.lerp_, aten.heaviside, aten.heaviside_}
_CASTING = {aten.copy, aten.copy_, aten.cat, aten.stack}
_INDICES = {"index", "indices", "offsets", "target"}
_MASKS = {"mask", "condition"}
_INTEGERS = (torch.int32, torch.int64)


def promote(arguments: Any) -> Any:
    """Half meets float in float, and int32 meets int64 in int64."""
    return _unify(arguments, Tensor.to, _widest)


def _widest(tensors: list[Tensor]) -> torch.dtype:
    """As in PyTorch, a scalar tensor does not widen others of its kind."""
    dtypes = [t.dtype for t in tensors if t.dim()] or [t.dtype for t in tensors]
    return functools.reduce(torch.promote_types, dtypes)


def _unify(
    arguments: Any,
    cast: Callable[[Tensor, torch.dtype], Tensor],
    choose: Callable[[list[Tensor]], torch.dtype],
    kinds: Sequence[Callable[[Tensor], bool]] = (
        lambda tensor: tensor.dtype.is_floating_point,
        lambda tensor: tensor.dtype in _INTEGERS,
    ),
) -> Any:
    """Give the tensors of each kind one type."""
    tensors = list(tensors_in(arguments))
    chosen: dict[int, torch.dtype] = {}
    for kind in kinds:
        if members := list(filter(kind, tensors)):
            dtype = choose(members)
            chosen |= {id(tensor): dtype for tensor in members if tensor.dtype != dtype}
    if not chosen:
        return arguments
    return map_tensors(lambda t: cast(t, chosen[id(t)]) if id(t) in chosen else t, arguments)


def _cast(record: Record, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else record(aten._to_copy.default, tensor, dtype=dtype)


def harmonize(record: Record, op: Any, args: tuple[Any, ...], mixed: bool) -> tuple[Any, ...]:
    """Cast operands whose types an IPU accepts together, but ATen does not.

    An IPU has no int64, so int32 serves wherever ATen wants that, and any type can be a mask.
    Unless types may be ``mixed``, only indices and masks are cast.
    """
    family = op.overloadpacket
    if op.namespace != "aten" or family in _CASTING:
        return args
    cast = functools.partial(_cast, record)
    operands, data = list(args), {}
    for position, (name, x) in enumerate(zip(argument_names(op), args, strict=False)):
        if name in _MASKS and isinstance(x, Tensor):
            operands[position] = cast(x, torch.bool)
        elif name == "sparse":  # An embedding's gradient is always dense.
            operands[position] = False
        elif name == "indices" and isinstance(x, list | tuple):
            operands[position] = map_tensors(
                lambda t: cast(t, torch.bool) if t.dtype == torch.uint8 else t, x
            )
        elif name in _INDICES and isinstance(x, Tensor) and family not in _PRODUCTS:
            if x.dtype in _INTEGERS:
                operands[position] = cast(x, torch.int64)
        else:
            data[position] = x
    if not mixed:
        return tuple(operands)
    if family in (aten.sub, aten.rsub):
        data = map_tensors(lambda t: cast(t, torch.int32) if t.dtype == torch.bool else t, data)
    elif family in _PRODUCTS:
        data = _unify(data, cast, _widest, [lambda _: True])
    elif family in _ASSIGNMENTS:
        data = _unify(data, cast, _first, [lambda _: True])
    elif torch.Tag.pointwise not in op.tags or family in _STRICT_POINTWISE:
        in_place = bool(mutated_arguments(op, args, {}))
        data = _unify(data, cast, _first if in_place or family in _LAYERS else _widest)
    return tuple(data.get(position, x) for position, x in enumerate(operands))


def _first(tensors: list[Tensor]) -> torch.dtype:
    return tensors[0].dtype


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
    return y, mean, record(aten.rsqrt.default, record(aten.add.Tensor, variance, eps))


REPLACEMENTS: dict[Any, Callable[..., Any]] = {aten.native_batch_norm.default: _batch_norm}
