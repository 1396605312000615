"""PyTorch calls that would read values in Python, or give shapes that depend on them.

Each is replaced by a static form that means the same.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tremula._torch.modules import (
    GROUPED_MM,
    MASK_IS_LEFT_ALIGNED,
    called_by_recurrent_layers,
    operator_name,
)
from tremula._torch.tracing import is_fake, map_tensors
from tremula.capture import assumptions, extensions, recurrent
from tremula.capture.ctc import ctc_loss
from tremula.capture.grouped_products import grouped_mm
from tremula.capture.recorder import Padded
from tremula.capture.scope import current_recorder, is_known, known_value
from tremula.capture.subscripts import Subscripts
from tremula.errors import CaptureError, user_source
from tremula.graph import tensors_in

Handlers = Mapping[Any, Callable[..., Any]]
"""Each takes the function that it replaces, then that function's arguments."""


def spellings(names: str) -> set[Any]:
    """The functions with these names, in ``torch``, ``torch.nn.functional`` and ``Tensor``."""
    spaces = (F, torch, Tensor)
    return {getattr(space, name, None) for space in spaces for name in names.split()} - {None}


def _masked_select(function: Any, input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    if is_known(mask) or input.is_floating_point():
        return input[mask.bool()]
    # Labels, which ``ctc_loss`` takes end to end. It never reads those that follow the chosen.
    labels = input.flatten()[(~mask.bool()).flatten().argsort(stable=True)]
    refusal = (
        "The shape of the result of masked_select depends on tensor values, but a compiled model "
        "has static shapes. Keep the shape and mask instead, for example with torch.where()."
    )
    current_recorder().padded[id(labels)] = Padded(labels, CaptureError(refusal, user_source()))
    return labels


def _tensor_split(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor):
        args = (args[0].tolist(), *args[1:])
    return function(input, *args, **kwargs)


def _tensor(function: Any, data: Any, *args: Any, **kwargs: Any) -> Tensor:
    """``torch.tensor([x, y])`` would read the scalar tensors ``x`` and ``y`` in Python."""
    if not isinstance(data, list | tuple) or not any(map(is_fake, tensors_in(data))):
        return function(data, *args, **kwargs)
    items = [x.reshape(()) if isinstance(x, Tensor) else _tensor(torch.tensor, x) for x in data]
    return torch.stack(items).detach().to(args[0] if args else kwargs.get("dtype"))


def _full(function: Any, size: Any, fill_value: Any, **kwargs: Any) -> Tensor:
    if not isinstance(fill_value, Tensor):
        return function(size, fill_value, **kwargs)
    kwargs["dtype"] = kwargs.get("dtype") or fill_value.dtype
    return function(size, 0, **kwargs).fill_(fill_value.detach().reshape(()))


def one_hot(function: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A class that is out of range gives zeros, as on an IPU."""
    if num_classes < 0:
        if not is_known(tensor):
            raise CaptureError(
                "OneHot num classes must be specified and must be constant: pass num_classes.",
                user_source(),
            )
        num_classes = known_value(tensor.max()) + 1
    return (tensor.unsqueeze(-1) == torch.arange(num_classes)).long()


def _checked_one_hot(function: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
    result = one_hot(function, tensor, num_classes)
    classes = result.shape[-1]
    message = f"The classes of one_hot must be from 0 to {classes - 1}."
    assumptions.assume((tensor >= 0) & (tensor < classes), message)
    return result


def _grouped_mm(function: Any, rows: Tensor, matrices: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    given = dict(zip(("offs", "bias", "out_dtype"), args, strict=False)) | kwargs
    ends = given.pop("offs", None)
    if ends is None or (rows.dim(), matrices.dim()) != (2, 3) or set(given.values()) - {None}:
        return function(rows, matrices, *args, **kwargs)
    return grouped_mm(rows, matrices, ends)


CTC_LOSSES = spellings("ctc_loss")
_MAY_SEE_PADDING = {
    *CTC_LOSSES,
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "ndim", "requires_grad")),
}
HANDLERS: Handlers = {
    **assumptions.HANDLERS,
    **recurrent.HANDLERS,
    **dict.fromkeys(CTC_LOSSES, lambda _, *args, **kwargs: ctc_loss(*args, **kwargs)),
    **dict.fromkeys(spellings("masked_select"), _masked_select),
    **dict.fromkeys(spellings("tensor_split"), _tensor_split),
    **dict.fromkeys((torch.tensor, torch.as_tensor), _tensor),
    torch.full: _full,
    F.one_hot: _checked_one_hot,
    GROUPED_MM: _grouped_mm,
    MASK_IS_LEFT_ALIGNED: lambda *_: False,
}


class StaticCalls(TorchFunctionMode):
    def __init__(self, handlers: Handlers, subscripts: Subscripts) -> None:
        super().__init__()
        self._subscripts = subscripts
        self._handlers = {**handlers, **subscripts.handlers()}
        self._padded = current_recorder().padded
        extensions.divert_scripted()

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._padded and function not in _MAY_SEE_PADDING:
            self._keep_padding_unseen(function, (args, kwargs))
        handler = self._handlers.get(function) or extensions.HANDLERS.get(operator_name(function))
        result = handler(function, *args, **kwargs) if handler else function(*args, **kwargs)
        self._subscripts.write_back()
        return result

    def _keep_padding_unseen(self, function: Any, arguments: Any) -> None:
        for tensor in tensors_in(arguments):
            padded = self._padded.get(id(tensor))
            if padded and (function is Tensor.to or not called_by_recurrent_layers()):
                raise padded.refusal


def _normal(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Our draw is ``mean + std * noise``, but PyTorch's passes no gradient to either."""
    args, kwargs = map_tensors(Tensor.detach, (args, kwargs))
    return function(*args, **kwargs)


@contextlib.contextmanager
def static_calls() -> Iterator[None]:
    """During a capture, calls mean exactly what they do in eager PyTorch."""
    current_recorder().mixes_types = False
    with StaticCalls({**HANDLERS, torch.normal: _normal}, Subscripts(wrap_round=False)):
        yield
