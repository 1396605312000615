"""What PyTorch calls mean in a program written for an IPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula._torch.modules import without_validation
from tremula._torch.tracing import map_tensors
from tremula.capture import recurrent
from tremula.capture.cuda_semantics import on_host
from tremula.capture.operators import promote
from tremula.capture.scope import is_known, known_value
from tremula.capture.static_calls import HANDLERS, Handlers, StaticCalls, one_hot, spellings
from tremula.capture.subscripts import Subscripts
from tremula.errors import CaptureError, user_source
from tremula.ops import mark_loss

_LOSSES = spellings(
    "binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy "
    "ctc_loss gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss "
    "margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss "
    "multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss "
    "triplet_margin_loss triplet_margin_with_distance_loss"
)
# These compare their operands' types before the recorder could cast them.
_PROMOTING = spellings(
    "scaled_dot_product_attention multi_head_attention_forward tensordot inner isclose cdist "
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell meshgrid cartesian_prod"
)
_FOLLOWING_INPUT = spellings(
    "linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "group_norm layer_norm rms_norm prelu"
)


def _widen_labels(arguments: Any) -> Any:
    return map_tensors(lambda t: t.long() if t.dtype == torch.int32 else t, arguments)


def _static(function: Any, args: Any, kwargs: Any) -> Any:
    handler = HANDLERS.get(function)
    return handler(function, *args, **kwargs) if handler else function(*args, **kwargs)


def _loss(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    return mark_loss(_static(function, *_widen_labels((args, kwargs))))


def _promoting(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _static(function, *promote((args, kwargs)))


def _following_input(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A layer's weights take the type of its input."""
    if input.is_floating_point():
        args, kwargs = map_tensors(lambda t: t.to(input.dtype), (args, kwargs))
    return function(input, *args, **kwargs)


def _take_along_dim(function: Any, input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    return function(input, _widen_labels(indices), dim)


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


_HANDLERS: Handlers = {
    **HANDLERS,
    **dict.fromkeys(_LOSSES, _loss),
    **dict.fromkeys((*_PROMOTING, *recurrent.CELLS), _promoting),
    **dict.fromkeys(_FOLLOWING_INPUT, _following_input),
    **dict.fromkeys(spellings("take_along_dim"), _take_along_dim),
    **dict.fromkeys(spellings("bincount"), _bincount),
    **dict.fromkeys(spellings("ipu"), lambda function, tensor, *args, **kwargs: tensor),
    **dict.fromkeys(spellings("one_hot"), one_hot),
}


class _IpuSemantics(StaticCalls):
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = on_host("ipu", function, args, kwargs)
        return super().__torch_function__(function, types, args, kwargs)


@contextlib.contextmanager
def ipu_semantics(training: bool = True) -> Iterator[None]:
    """Built-in losses mark the loss, types may be mixed, and ``"ipu"`` is a device."""
    handlers = _HANDLERS if training else {**_HANDLERS, F.batch_norm: _untrained_batch_norm}
    with without_validation(), _IpuSemantics(handlers, Subscripts(wrap_round=True)):
        yield
