"""Classification losses."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tremula.onnx._node import Node
from tremula.onnx._table import row

_NO_LABEL = -(2**62)


@row("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    node: Node, log_probabilities: Tensor, labels: Tensor, weights: Tensor | None = None
) -> Tensor:
    return F.nll_loss(
        log_probabilities,
        node.guarded(labels.long(), 0),
        None if weights is None else weights.detach(),
        ignore_index=node.get("ignore_index", _NO_LABEL),
        reduction=node["reduction"],
    )


@row("SoftmaxCrossEntropyLoss")
def cross_entropy(node: Node, scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> Any:
    log_probabilities = scores.log_softmax(1)
    return negative_log_likelihood(node, log_probabilities, labels, weights), log_probabilities
