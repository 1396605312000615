"""Computes an operator's fake result, several times faster than ``FakeTensorMode`` alone."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

from tremula.graph import tensors_in

aten = torch.ops.aten
_META = torch.device("meta")
_MOST_REMEMBERED = 20_000
_PLAIN_VIEWS = {
    *(aten.view.default, aten.expand.default, aten.permute.default, aten.transpose.int),
    *(aten.select.int, aten.slice.Tensor, aten.unsqueeze.default, aten.squeeze.dim),
    *(aten.t.default, aten.alias.default, aten.detach.default),
}


class _Fresh(NamedTuple):
    """A result with memory of its own."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


_remembered: dict[Hashable, Any] = {}
_attributes: dict[torch.device, dict[str, Any]] = {}


def fake_empty(
    mode: FakeTensorMode,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    with torch._C._DisableTorchDispatch():
        if strides is None:
            return _fake(mode, torch.empty(shape, dtype=dtype, device=_META), device)
        return _fake(mode, torch.empty_strided(shape, strides, dtype=dtype, device=_META), device)


def _fake(mode: FakeTensorMode, meta: Tensor, device: torch.device) -> Tensor:
    """``FakeTensor(mode, meta, device)``, which spends its time on attributes that never differ."""
    if (attributes := _attributes.get(device)) is None or not mode._allow_unsafe_data_ptr_access:
        fake = FakeTensor(mode, meta, device)
        if fake.fake_device == device:
            _attributes[device] = vars(fake) | {"fake_mode": None}
        return fake
    fake = Tensor._make_subclass(
        FakeTensor, meta, meta.requires_grad, dispatch_device=True, device_for_backend_keys=device
    )
    torch._C._set_warn_deprecated_on_mutable_data_ptr(fake)
    vars(fake).update(attributes, fake_mode=mode)
    return fake


def fake_result(mode: FakeTensorMode, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """``op(*args, **kwargs)``, for fake operands, where ``mode`` is the only active mode."""
    if op in _PLAIN_VIEWS and isinstance(args[0], FakeTensor):
        with in_kernel_invocation_manager(mode):
            view = op(*args, **kwargs)
        return _fake(mode, view, args[0].fake_device)
    by_value = _numbers_matter(op)
    if by_value is None:
        return op(*args, **kwargs)
    # A weight's update has many operators on one shape, and what they do depends on no shape.
    shared = None if by_value or "memory_format" in kwargs else _shared_form(args, kwargs)
    signature = _signature((*args, *kwargs.items()), by_value, shared is None)
    key = (op, torch.get_default_dtype(), signature)
    known = _remembered.get(key)
    if isinstance(known, _Fresh):
        shape, strides = shared or known[:2]
        return fake_empty(mode, shape, strides, known.dtype, known.device)
    if known is not None:
        return tuple(item and fake_empty(mode, *item) for item in known)
    result = op(*args, **kwargs)
    if shared is None or (isinstance(result, Tensor) and (result.shape, result.stride()) == shared):
        _remember(key, (args, kwargs), result)
    return result


def _shared_form(args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """The shape and the dense strides that all operands have, apart from scalars."""
    tensors = [x for x in tensors_in((args, kwargs)) if x.dim()]
    if not tensors or any(x.layout != torch.strided for x in tensors):
        return None
    first, forms = tensors[0], {(x.shape, x.stride()) for x in tensors}
    dense = first.is_contiguous() or first.is_contiguous(memory_format=torch.channels_last)
    return forms.pop() if dense and len(forms) == 1 and first.numel() > 1 else None


@functools.cache
def _numbers_matter(op: Any) -> bool | None:
    """Whether the result's form depends on numbers' values; None if it may not be remembered."""
    if op.namespace != "aten" or op.is_view or op._schema.is_mutable:
        return None
    return torch.Tag.pointwise not in op.tags or op.overloadpacket is aten.pow


def _signature(item: Any, by_value: bool, shapes: bool) -> object:
    if isinstance(item, FakeTensor):
        if item.layout != torch.strided:
            return object()
        form = (item.shape, item.stride(), item.storage_offset()) if shapes else item.dim() > 0
        return form, item.dtype, item.fake_device
    if isinstance(item, list | tuple):
        return tuple([_signature(x, by_value, shapes) for x in item])
    if not by_value and type(item) in (int, float):
        return type(item)
    return type(item), item


def _remember(key: Hashable, operands: Any, result: Any) -> None:
    storages = {
        tensor.untyped_storage()._cdata for tensor in tensors_in(operands) if not tensor.is_sparse
    }
    forms: list[_Fresh | None] = []
    for x in result if isinstance(result, tuple) else (result,):
        if x is None:
            forms.append(None)
            continue
        if not isinstance(x, FakeTensor) or x.layout != torch.strided or x.is_complex():
            return
        if x.storage_offset() or x.untyped_storage()._cdata in storages:
            return
        storages.add(x.untyped_storage()._cdata)
        forms.append(_Fresh(tuple(x.shape), x.stride(), x.dtype, x.fake_device))
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    _remembered[key] = forms if isinstance(result, tuple) else forms[0]
