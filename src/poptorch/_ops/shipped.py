"""PyTorch functions for the custom operators that IPU programs commonly use."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from poptorch._errors import create_error
from poptorch._ops import context
from tremula import collectives, ops
from tremula.capture.scope import replica_count


class _Proxy(torch.autograd.Function):
    """The value of one tensor, with the gradient going to another."""

    @staticmethod
    def forward(context: Any, value: Tensor, proxy: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def _proxy(value: Tensor, proxy: Tensor) -> Tensor:
    return _Proxy.apply(value.detach(), proxy)


def _choose(what: str, choice: Any, table: dict[str, Any]) -> Any:
    if choice not in table:
        raise create_error(f"The attribute {what} must be one of {list(table)}, not {choice!r}.")
    return table[choice]


def _copy(x: Tensor, **layout: Any) -> Tensor:
    """For operators that only move a tensor between an IPU's tiles."""
    return x.clone()


# The SDK's own


def _gather_last(x: Tensor, index: Tensor, debug_str: str = "") -> Tensor:
    if x.shape[:-1] != index.shape[:-1]:
        raise create_error(
            "FastGatherLastDim needs an index whose shape differs from the input's only in the "
            f"last dimension, not {list(index.shape)} for {list(x.shape)}."
        )
    return x.gather(-1, index.long())


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 1.0) -> Tensor:
    return F.softplus(x, beta, threshold)


def _upsample(x: Tensor, scaling_factor: float = 2.0, align_corners: int = 0) -> Tensor:
    return F.interpolate(x, None, scaling_factor, "bilinear", bool(align_corners))


def _embedding(weight: Tensor, index: Tensor, padding_idx: int | None = None, **_: Any) -> Tensor:
    return F.embedding(index, weight, padding_idx)


def _ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    reduction: str = "Mean",
    blank: int = 0,
    zeroInfinity: int = 0,
    enableReducedClassesInLabel: int = 0,
    outDataType: str = "",
) -> tuple[Tensor, Tensor]:
    """The second result is PopART's scratch space for the backward pass."""
    how = _choose("reduction", reduction, {"Sum": "sum", "Mean": "mean", "None": "none"})
    lengths = (input_lengths, target_lengths)
    loss = F.ctc_loss(log_probs.float(), targets, *lengths, blank, how, bool(zeroInfinity))
    return loss, torch.zeros_like(log_probs)


# Collectives


def _group(attributes: dict[str, Any]) -> tuple[int, int]:
    """The size and the stride, from PopART's ``[replicas, stride, size]``."""
    replicas = replica_count() or 1
    _, stride, size = attributes.pop("__collectiveReplicaGrouping", (replicas, 1, replicas))
    operation = attributes.pop("op", "sum")
    if attributes or operation not in ("sum", "add", 0):
        raise create_error(
            "A replicated collective sums, and takes only __collectiveReplicaGrouping, but was "
            f"given {attributes or {'op': operation}}. Register a function of your own."
        )
    return (size, stride) if replica_count() else (1, 1)


def _all_gather(x: Tensor, **attributes: Any) -> Tensor:
    """As in PopART, ``x`` gets only this replica's gradient of its own row."""
    size, stride = _group(attributes)
    own = torch.arange(size, device=x.device) == collectives.replica_index(size, stride)
    everyone = collectives.all_gather(x.detach(), size, stride)
    return torch.where(own.view(-1, *[1] * x.dim()), x, everyone)


def _all_reduce(x: Tensor, **attributes: Any) -> Tensor:
    return collectives.all_reduce(x, *_group(attributes))


def _all_reduce_one_way(x: Tensor, backwards: int = 0, **attributes: Any) -> Tensor:
    """Sums either the values or their gradients, as tensor parallelism needs."""
    total = _all_reduce(x, **attributes)
    return _proxy(x, total) if backwards else _proxy(total, x)


def _reduce_scatter(x: Tensor, **attributes: Any) -> Tensor:
    size, stride = _group(attributes)
    total = collectives.all_reduce(x, size, stride).flatten()
    shards = F.pad(total, (0, -len(total) % size)).view(size, -1)
    return shards.index_select(0, collectives.replica_index(size, stride).view(1)).flatten()


def _all_to_all(x: Tensor, **attributes: Any) -> Tensor:
    size, stride = _group(attributes)
    if not x.dim() or len(x) % size:
        raise create_error(
            f"ReplicatedAllToAll splits the first dimension among {size} replicas, but the shape "
            f"is {list(x.shape)}. Pad it to a multiple of {size}."
        )
    return collectives.all_to_all(x.unflatten(0, (size, -1)), size, stride).flatten(0, 1)


# From Graphcore's applications and add-ons


def _moving_average(weight: Tensor, average: Tensor, factor: Tensor) -> Tensor:
    """The SDK applies ``factor`` once for each update. Each micro-batch applies its root."""
    compilation = context.current()
    parts = compilation.options.Training.gradient_accumulation if compilation else 1
    with torch.no_grad():
        kept = factor.float().reshape(()) ** (1 / parts)
        average.copy_(kept * average.float() + (1 - kept) * weight.float())
    return average.detach()


def _nms(
    scores: Tensor,
    boxes: Tensor,
    numDetections: int,
    threshold: float = 0.5,
    scoreThreshold: float = 0.0,
    sigma: float = 0.0,
    useGather: int = 0,
) -> list[Tensor]:
    return ops.suppress_boxes(scores, boxes, numDetections, threshold, scoreThreshold, sigma)


def _distance(p: int, a: Tensor, b: Tensor, root_path: str = "") -> Tensor:
    return torch.cdist(a.float(), b.float(), p).to(a.dtype)


def _quantise(x: Tensor, exponent_bits: int, mantissa_bits: int, stochastic: bool) -> Tensor:
    """Round to a small floating-point format that has subnormals and saturates."""
    top = 2 ** (exponent_bits - 1) - 1
    largest = 2.0**top * (2 - 2.0**-mantissa_bits)
    size = x.detach().float().abs().clamp(max=largest)
    power = (size.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power.clamp(min=2.0 ** (1 - top)) * 2.0**-mantissa_bits
    steps = size / spacing
    above = steps - steps.floor() > (torch.rand_like(steps) if stochastic else 0.5)
    return ((steps.floor() + above) * spacing * x.detach().sign()).to(x.dtype)


def _simulated_quantisation(
    x: Tensor,
    exponent_bits: int,
    mantissa_bits: int,
    rounding: str = "stochastic",
    fwd: int = 1,
    bwd: str = "stop",
    root_path: str = "",
) -> Tensor:
    stochastic = _choose("rounding", rounding, {"stochastic": True, "nearest": False})

    def quantise(values: Tensor) -> Tensor:
        return _quantise(values, exponent_bits, mantissa_bits, stochastic)

    backward = _choose("bwd", bwd, {"quantise": quantise, "ste": torch.clone, "stop": None})

    class Quantise(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, values: Tensor) -> Tensor:
            return quantise(values) if fwd else values.clone()

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> Tensor:
            return backward(gradient)

    return Quantise.apply(x if backward else x.detach())


def _sparse_product(
    dense: Tensor,
    mode: str,
    n_rows: int,
    n_cols: int,
    block_size: int,
    rows: Sequence[int],
    cols: Sequence[int],
    values: Sequence[float],
) -> Tensor:
    """A product with a constant matrix of square blocks, whose corners are ``rows, cols``."""
    transposed = _choose("mode", mode, {"sparse_dense": False, "dense_sparse": True})
    blocks = dense.new_tensor(values).view(-1, block_size, block_size)
    if transposed:
        dense, blocks, rows, cols, n_rows = dense.T, blocks.mT, cols, rows, n_cols
    to, of = (torch.tensor(at, device=dense.device).long() // block_size for at in (rows, cols))
    products = blocks @ dense.unflatten(0, (-1, block_size)).index_select(0, of)
    zeros = dense.new_zeros(n_rows // block_size, block_size, dense.shape[1])
    result = zeros.index_add(0, to, products).flatten(0, 1)
    return result.T if transposed else result


def _leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


SHIPPED: dict[tuple[str, str], Callable[..., Any]] = {
    ("poptorch.custom_ops", "Embedding"): _embedding,
    ("poptorch.custom_ops", "FastGatherLastDim"): _gather_last,
    ("poptorch.custom_ops", "TorchSoftplus"): _softplus,
    ("poptorch.custom_ops", "UpsampleBilinear2d"): _upsample,
    ("ai.graphcore", "Ctc"): _ctc,
    ("ai.graphcore", "ReplicatedAllGather"): _all_gather,
    ("ai.graphcore", "ReplicatedAllReduce"): _all_reduce,
    ("ai.graphcore", "ReplicatedAllReduceTP"): _all_reduce_one_way,
    ("ai.graphcore", "ReplicatedAllToAll"): _all_to_all,
    ("ai.graphcore", "ReplicatedReduceScatter"): _reduce_scatter,
    ("ai.graphcore", "AutogradProxy"): _proxy,
    ("ai.graphcore", "CopyTensor"): _copy,
    ("ai.graphcore", "L1Distance"): functools.partial(_distance, 1),
    ("ai.graphcore", "L2Distance"): functools.partial(_distance, 2),
    ("ai.graphcore", "Nms"): _nms,
    ("ai.graphcore", "RemapCE"): _copy,
    ("ai.graphcore", "SimulatedQuant"): _simulated_quantisation,
    ("ai.graphcore", "StaticSparseMatmul"): _sparse_product,
    ("com.acme", "ExpMovAvg"): _moving_average,
    ("custom.ops", "LeakyRelu"): _leaky_relu,
}
"""By domain and name."""
