"""The loss operators of ``ai.graphcore``."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popart._dialect.table import dialect_of, macro, refusal, row, spelled
from tremula.capture.ctc import CTC_LOSS, ctc_loss
from tremula.onnx import Lowering, Node, Value, torch_dtype
from tremula.onnx.internal import as_type, type_name, widened

_NO_LABEL = -(2**62)
_HALF_FLOOR = 6.104e-05


def reduced(node: Node, x: Tensor) -> Tensor:
    reductions = {"Mean": torch.mean, "Sum": torch.sum, "None": lambda data: data}
    return node.choice("reduction", reductions, "Mean")(x)


@row("IdentityLoss")
def identity_loss(node: Node, x: Tensor) -> Tensor:
    if not x.is_floating_point() and node.get("reduction") != "None":
        return reduced(node, x.double()).to(x.dtype)
    return reduced(node, x)


@row("L1")
def l1_loss(node: Node, x: Tensor) -> Tensor:
    return as_type(reduced(node, widened(x).abs()) * node["lambda"], x.dtype)


def _at_least(node: Node, x: Tensor, floor: float) -> Tensor:
    """Clamps the value, and lets the gradient through."""
    low = x.detach().clamp(min=floor)
    return low + (x - x.detach()) if node.training else low


def _picked(node: Node, scores: Tensor, labels: Tensor) -> Tensor:
    """Each label's score, or zero where the label is ignored."""
    rows, labels = scores.reshape(-1, scores.shape[-1]), node.guarded(labels.long(), 0)
    ignored = node.get("ignoreIndex", _NO_LABEL)
    negated = F.nll_loss(rows, labels.reshape(-1), ignore_index=ignored, reduction="none")
    return -negated.reshape(labels.shape)


def _finish(node: Node, likelihoods: Tensor, labels: Tensor) -> Tensor:
    if "ignoreIndex" not in node.attributes:
        return -reduced(node, likelihoods)
    counted = labels.long() != node["ignoreIndex"]
    losses = torch.where(counted, -likelihoods, 0)
    if node.get("reduction", "Mean") != "Mean":
        return reduced(node, losses)
    return as_type(widened(losses).sum() / counted.sum().clamp(min=1), losses.dtype)


def _floor(x: Tensor, single: float) -> float:
    return _HALF_FLOOR if x.dtype == torch.float16 else single


def _of_logarithms(node: Node, logarithms: Tensor, labels: Tensor) -> Tensor:
    return _finish(node, _picked(node, logarithms, labels), labels)


def _of_probabilities(node: Node, probabilities: Tensor, labels: Tensor) -> Tensor:
    """The SDK puts one floor under the probability for the loss, and another for its gradient."""
    picked = _picked(node, probabilities, labels)
    logarithms = _at_least(node, picked, _floor(picked, 1e-10)).log()
    return _finish(node, _at_least(node, logarithms, math.log(_floor(picked, 1e-7))), labels)


def _of_logits(node: Node, logits: Tensor, labels: Tensor) -> Tensor:
    picked = _picked(node, logits.log_softmax(-1), labels)
    return _finish(node, _at_least(node, picked, math.log(_floor(picked, 1e-7))), labels)


def _logits_of(lowering: Lowering, node: Node, probabilities: Value) -> Value | None:
    """The input of the Softmax that made ``probabilities``, unless their gradient is wanted."""
    step = lowering.producer(probabilities) if lowering.training else None
    if step is None or step.node.op_type != "Softmax" or step.guard is not lowering.guard:
        return None
    if any(lowering.scope.get(name) is probabilities for name in lowering.kept):
        return None
    return step.inputs[0] if step.node["axis"] in (-1, len(probabilities.shape) - 1) else None


@macro("Nll")
def negative_log_likelihood(lowering: Lowering, node: Node, scores: Value, labels: Value) -> Value:
    if labels.dtype.is_floating_point:
        raise refusal(node, f"Expected the label tensor to be fixed point, not {labels.dtype}.")
    if labels.shape != scores.shape[:-1]:
        if dialect_of(lowering).building:  # The SDK's Builder takes the shape from the labels.
            return lowering.emit(
                lambda n, x: reduced(n, x.to(scores.dtype)), node, labels, folds=False
            )
        label, given = (
            f"{type_name(value.element_type):8}{spelled(value.shape)}" for value in (labels, scores)
        )
        raise refusal(
            node,
            f"The label tensor ({label}) must have shape {spelled(scores.shape[:-1])} to match "
            f"all but the final dimension of the probabilities tensor ({given})",
        )
    if node.get("inputIsLogProbability"):
        return lowering.emit(_of_logarithms, node, scores, labels)
    if logits := _logits_of(lowering, node, scores):  # Its gradient survives a probability of 0.
        return lowering.emit(_of_logits, node, logits, labels)
    return lowering.emit(_of_probabilities, node, scores, labels)


@row("Ctc")
def connectionist(node: Node, scores: Tensor, labels: Tensor, *lengths: Tensor) -> Any:
    """The loss, and the SDK's second output: each sequence's gradient of its own loss."""
    if scores.dim() != 3 or labels.dim() != 2 or not scores.is_floating_point():
        raise ValueError("it takes log-probabilities [time, batch, classes] and [batch, length]")
    dtype = torch_dtype(node["outDataType"]) if node.get("outDataType") else scores.dtype
    if not dtype.is_floating_point:
        raise ValueError(f"outDataType must be a floating-point type, not {dtype}")
    steps, counts = (node.guarded(item.long(), 0) for item in lengths)
    operands = labels.long(), steps, counts, node.get("blank", 0)
    zero, reduction = bool(node.get("zeroInfinity")), node.get("reduction", "Mean").lower()
    loss = ctc_loss(widened(scores), *operands, reduction, zero)
    gradient = CTC_LOSS(widened(scores).detach(), *operands, zero)[1]
    return as_type(loss, dtype), as_type(gradient, dtype)
