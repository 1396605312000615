"""What PyTorch calls mean in a program written for an IPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tremula._torch.functional import decomposition
from tremula._torch.tracing import map_tensors
from tremula.errors import CaptureError, user_source
from tremula.graph import tensors_in
from tremula.ops import mark_loss

aten = torch.ops.aten

_LOSS_NAMES = (
    "binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy "
    "ctc_loss gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss "
    "margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss "
    "multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss "
    "triplet_margin_loss triplet_margin_with_distance_loss"
).split()
_LOSSES = {getattr(space, name, None) for space in (F, torch) for name in _LOSS_NAMES} - {None}

_RECURRENT = {
    torch.lstm: aten.lstm,
    torch.gru: aten.gru,
    torch.rnn_tanh: aten.rnn_tanh,
    torch.rnn_relu: aten.rnn_relu,
}


def _widen_labels(arguments: Any) -> Any:
    return map_tensors(lambda t: t.long() if t.dtype == torch.int32 else t, arguments)


def _promote(arguments: Any) -> Any:
    dtypes = [tensor.dtype for tensor in tensors_in(arguments) if tensor.is_floating_point()]
    dtype = functools.reduce(torch.promote_types, dtypes)
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, arguments)


def _loss(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = _widen_labels((args, kwargs))
    return mark_loss(function(*args, **kwargs))


def _recurrent(function: Any, *args: Any) -> Any:
    """Unroll over time: the fused kernels differ by device, and cannot fuse micro-batches."""
    if not isinstance(args[3], bool):
        raise CaptureError(
            "A PackedSequence has a shape that depends on its lengths, but a compiled model has "
            "static shapes. Pass the padded sequences, and mask the results.",
            user_source(),
        )
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return decomposition(_RECURRENT[function].input)(*_promote(args))


def _promoting(function: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _promote((args, kwargs))
    return function(*args, **kwargs)


def _one_hot(function: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise CaptureError(
            "OneHot num classes must be specified and must be constant: pass num_classes.",
            user_source(),
        )
    return (tensor.unsqueeze(-1) == torch.arange(num_classes)).long()


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_LOSSES, _loss),
    **dict.fromkeys(_RECURRENT, _recurrent),
    F.scaled_dot_product_attention: _promoting,
    F.one_hot: _one_hot,
    Tensor.ipu: lambda function, tensor, *args, **kwargs: tensor,
}


def _on_host(argument: Any) -> Any:
    is_ipu = isinstance(argument, str | torch.device) and str(argument).partition(":")[0] == "ipu"
    return torch.device("cpu") if is_ipu else argument


class _Habits(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _on_host(kwargs["device"])
        if function is Tensor.to:
            args = tuple(map(_on_host, args))
        if function in _HANDLERS:
            return _HANDLERS[function](function, *args, **kwargs)
        return function(*args, **kwargs)


@contextlib.contextmanager
def ipu_habits() -> Iterator[None]:
    """Built-in losses mark the loss, labels may be int32, and ``"ipu"`` is a device."""
    distribution = torch.distributions.Distribution
    validating = distribution._validate_args
    distribution.set_default_validate_args(False)  # Validation branches on values.
    try:
        with _Habits():
            yield
    finally:
        distribution.set_default_validate_args(validating)
