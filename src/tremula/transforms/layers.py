"""Lowers the layers whose own rule for lanes is missing or slow."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tremula.graph import value
from tremula.ops import primitives
from tremula.transforms.lanes import Laned, Lanes, Value, laned_in

aten = torch.ops.aten
_ONE_ROW = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}


def _joined(lanes: Lanes, function: Callable[..., Tensor], *values: Value) -> Value:
    """Apply ``function`` with the lanes joined to its operands' batch axis."""
    if not laned_in(values):
        return function(*values)
    result = function(*(lanes.spread(x).flatten(0, 1) for x in values))
    return Laned(result.unflatten(0, (lanes.count, -1)))


def _convolution(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value | None:
    input, rest = a.pop("input"), a
    if laned_in(rest):
        return None

    def convolve(x: Tensor) -> Tensor:
        settings = dict(rest)
        if sequence := x.dim() == 3:  # As an image of one row, so that its channels can be last.
            x, settings["weight"] = x.unsqueeze(2), rest["weight"].unsqueeze(2)
            settings |= {name: [first, *rest[name]] for name, first in _ONE_ROW.items()}
        x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
        y = torch.convolution(x, **settings)
        return y.squeeze(2) if sequence else y

    return _joined(lanes, convolve, input)


def _group_norm(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> tuple[Value] | None:
    if laned_in((a["weight"], a["bias"])) or not _only_first_result_used(node):
        return None

    def normalise(x: Tensor) -> Tensor:
        return torch.group_norm(x, a["group"], a["weight"], a["bias"], a["eps"])

    return (_joined(lanes, normalise, a["input"]),)


def _fixed_batch_norm(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Any:
    if not _only_first_result_used(node):
        return None
    input, operands = a["input"], (a["running_mean"], a["running_var"], a["weight"], a["bias"])
    if laned_in(operands):
        return (lanes.map(_normalise, input, *operands, a["eps"]),)
    return (_joined(lanes, lambda x: F.batch_norm(x, *operands, eps=a["eps"]), input),)


def _normalise(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 2))
    scale = (variance + eps).rsqrt()
    y = (x - mean.view(shape)) * (scale if weight is None else scale * weight).view(shape)
    return (y if bias is None else y + bias.view(shape)).to(x.dtype)


def _batch_norm(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> tuple[Value, ...]:
    x, weight, bias, eps = a.values()
    dtype = value(node)[1].dtype
    if not laned_in((x, weight, bias)):
        weight, bias = (None if t is None else t.to(dtype) for t in (weight, bias))
        y, mean, inverse = torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)
        return y, mean.to(dtype), (inverse.to(dtype) ** -2 - eps).clamp(min=0)

    def normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, ...]:
        axes, wide = [0, *range(2, x.dim())], x.to(dtype)
        mean = wide.mean(axes, keepdim=True)
        variance = (wide - mean).square().mean(axes)
        y = _normalise(wide, mean.flatten(), variance, weight, bias, eps)
        return y.to(x.dtype), mean.flatten(), variance

    return lanes.map(normalise, x, weight, bias)


def _attention(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> tuple[Value] | None:
    """Capture records the CPU's kernel. Let PyTorch choose again, for this device."""
    if not _only_first_result_used(node):
        return None
    operands = [a["query"], a["key"], a["value"]]
    if a["attn_mask"] is not None:
        batch = value(node)[0].shape[0]

        def widen(mask: Tensor) -> Tensor:
            mask = mask.reshape(*[1] * (4 - mask.dim()), *mask.shape)
            return mask.expand(batch, -1, -1, -1)

        operands.append(lanes.map(widen, a["attn_mask"]))

    def attend(query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        options = {"scale": a["scale"], "enable_gqa": query.shape[1] != key.shape[1]}
        return F.scaled_dot_product_attention(
            query, key, values, mask, is_causal=a["is_causal"], **options
        )

    return (_joined(lanes, attend, *operands),)


def _paired_loss(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value | None:
    """Its backward pass takes the shape of one operand for both, so both need lanes."""
    first, second, *rest = a.values()
    if len(laned_in((first, second))) != 1:
        return None
    operator: Any = node.target
    return lanes.map(operator, Laned(lanes.spread(first)), Laned(lanes.spread(second)), *rest)


def _only_first_result_used(node: fx.Node) -> bool:
    return all(user.args[1] == 0 for user in node.users)


RULES: dict[Any, Callable[[Lanes, fx.Node, dict[str, Any]], Any]] = {
    aten.convolution.default: _convolution,
    aten.native_group_norm.default: _group_norm,
    aten.native_batch_norm.default: _fixed_batch_norm,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    primitives.batch_norm.default: _batch_norm,
    aten.binary_cross_entropy.default: _paired_loss,
    aten.mse_loss.default: _paired_loss,
    aten.huber_loss.default: _paired_loss,
    aten.smooth_l1_loss.default: _paired_loss,
    aten.soft_margin_loss.default: _paired_loss,
}
