"""What PyTorch calls mean in a program written for an IPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tremula._torch.modules import MASK_IS_LEFT_ALIGNED, without_validation
from tremula._torch.tracing import is_fake, map_tensors
from tremula.capture import recurrent
from tremula.capture.ctc import ctc_loss
from tremula.capture.operators import promote
from tremula.capture.scope import is_known, known_value
from tremula.capture.subscripts import Subscripts
from tremula.errors import CaptureError, user_source
from tremula.graph import tensors_in
from tremula.ops import mark_loss


def _named(names: str) -> set[Any]:
    """Each function under all of its spellings."""
    spaces = (F, torch, Tensor)
    return {getattr(space, name, None) for space in spaces for name in names.split()} - {None}


_LOSSES = _named(
    "binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy "
    "gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss "
    "margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss "
    "multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss "
    "triplet_margin_loss triplet_margin_with_distance_loss"
)
# These compare their operands' types before the recorder could cast them.
_PROMOTING = _named(
    "scaled_dot_product_attention multi_head_attention_forward tensordot inner isclose cdist "
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell meshgrid cartesian_prod"
)
_FOLLOWING_INPUT = _named(
    "linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "group_norm layer_norm rms_norm prelu"
)


def _widen_labels(arguments: Any) -> Any:
    return map_tensors(lambda t: t.long() if t.dtype == torch.int32 else t, arguments)


def _loss(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = _widen_labels((args, kwargs))
    return mark_loss(function(*args, **kwargs))


def _promoting(function: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = promote((args, kwargs))
    return function(*args, **kwargs)


def _following_input(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A layer's weights take the type of its input."""
    if input.is_floating_point():
        args, kwargs = map_tensors(lambda t: t.to(input.dtype), (args, kwargs))
    return function(input, *args, **kwargs)


def _take_along_dim(function: Any, input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    return function(input, _widen_labels(indices), dim)


def _masked_select(function: Any, input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask.bool()]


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


def _one_hot(function: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        if not is_known(tensor):
            raise CaptureError(
                "OneHot num classes must be specified and must be constant: pass num_classes.",
                user_source(),
            )
        num_classes = known_value(tensor.max()) + 1
    return (tensor.unsqueeze(-1) == torch.arange(num_classes)).long()


def _bincount(
    function: Any, input: Tensor, weights: Tensor | None = None, minlength: int = 0
) -> Tensor:
    if is_known(input):
        minlength = max([minlength, *(number + 1 for number in known_value(input))])
    elif minlength < 1:
        raise CaptureError(
            "Bincount `minlength` must be specified and must be a constant. On the IPU MK2 "
            "platform the minimum length is also the maximum length.",
            user_source(),
        )
    weights = torch.ones_like(input, dtype=torch.int64) if weights is None else weights
    return weights.new_zeros(minlength).index_add(0, input.long(), weights)


def _untrained_batch_norm(
    function: Any, x: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any
) -> Tensor:
    """Only training updates the running statistics, whatever the layer's mode."""
    statistics = (None, None) if options["training"] else (mean, variance)
    return function(x, *statistics, **options)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_LOSSES, _loss),
    **dict.fromkeys(
        _named("ctc_loss"), lambda _, *args, **kwargs: _loss(ctc_loss, *args, **kwargs)
    ),
    **dict.fromkeys(_PROMOTING, _promoting),
    **dict.fromkeys(_FOLLOWING_INPUT, _following_input),
    **dict.fromkeys(_named("take_along_dim"), _take_along_dim),
    **dict.fromkeys(_named("masked_select"), _masked_select),
    **dict.fromkeys(_named("tensor_split"), _tensor_split),
    **dict.fromkeys(_named("bincount"), _bincount),
    **recurrent.HANDLERS,
    **dict.fromkeys((torch.tensor, torch.as_tensor), _tensor),
    torch.full: _full,
    F.one_hot: _one_hot,
    MASK_IS_LEFT_ALIGNED: lambda *_: False,
    **dict.fromkeys(_named("ipu"), lambda function, tensor, *args, **kwargs: tensor),
}


def _on_host(argument: Any) -> Any:
    is_ipu = isinstance(argument, str | torch.device) and str(argument).partition(":")[0] == "ipu"
    return torch.device("cpu") if is_ipu else argument


class _IpuSemantics(TorchFunctionMode):
    def __init__(self, training: bool) -> None:
        super().__init__()
        self._subscripts = Subscripts()
        self._handlers = _HANDLERS | self._subscripts.handlers()
        if not training:
            self._handlers[F.batch_norm] = _untrained_batch_norm

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _on_host(kwargs["device"])
        if function is Tensor.to:
            args = tuple(map(_on_host, args))
        handler = self._handlers.get(function)
        result = handler(function, *args, **kwargs) if handler else function(*args, **kwargs)
        self._subscripts.write_back()
        return result


@contextlib.contextmanager
def ipu_semantics(training: bool = True) -> Iterator[None]:
    """Built-in losses mark the loss, types may be mixed, and ``"ipu"`` is a device."""
    with without_validation(), _IpuSemantics(training):
        yield
