"""The C++ operators of popxl_addons and of Graphcore's applications, as PyTorch functions.

``tremula run`` puts these in place of the modules that cppimport would compile.
"""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import popart
from popart._internal import ir as _ir
from popart._internal.ir.base import Function, Meaning
from popxl.fp8_utils import best_scale
from popxl.ops.collectives import collectives
from tremula.plan import Grouping

_ADD, _MAX = popart.CollectiveOperator.Add, popart.CollectiveOperator.Max
Ids = Mapping[int, str]
_MODULES: dict[str, dict[str, Any]] = {}


def members(module: str) -> dict[str, Any]:
    """The contents of the extension module of that full name."""
    stem = module.rpartition(".")[2]
    if stem not in _MODULES:
        raise ImportError(
            f"{module} is a C++ operator for Poplar, and Tremula has no replacement for it. Write "
            "it with popxl.ops instead.",
            name=module,
        )
    # Llama and Dolly have a module of the same name that pairs features otherwise.
    halves = stem == "rotary_pos_embed_binding" and "popxl_addons" not in module.split(".")
    return _MODULES["rotary of halves" if halves else stem]


def _operator(module: str, name: str, **others: Any) -> Callable[[Function], Function]:
    """Registers ``describe(*parameters)``, which gives a function, and perhaps a result type."""

    def register(describe: Function) -> Function:
        def create(
            graph: _ir.Graph, inputs: Ids, outputs: Ids, *args: Any, **kwargs: Any
        ) -> _ir.Op:
            *parameters, settings = *args, *kwargs.values()
            tensors = [graph.getTensor(inputs[index]) for index in sorted(inputs)]
            made = describe(*parameters)
            function, kind = made if isinstance(made, tuple) else (made, tensors[0].info.dataType())
            op = _ir.op.named("Custom")(graph, settings, Meaning(function, folds=False))
            op.type = name
            op.infer(tensors, [kind] * len(outputs))
            if "Scatter" in name or "Gather" in name:
                whole = tensors[0].info.shape() if parameters[-1] is True else []
                op.results[0].set(kind, metaShape=whole)
            return op.add(tensors, [outputs[index] for index in sorted(outputs)])

        factory = types.SimpleNamespace(createOpInGraph=create, create_op_in_graph=create)
        _MODULES[module] = {f"{name}Op": factory, **others}
        return describe

    return register


def _group(grouping: popart.ReplicaGrouping) -> Grouping:
    return Grouping(grouping.getGroupSize(), grouping.getStride())


def _rotate(count: int, halves: bool, x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    """``x`` is ``[batch, position, head, feature]``. Its first ``count`` features turn in pairs."""
    sin, cos = (table.to(x.dtype).unsqueeze(2) for table in (sin, cos))
    axis, part = -2 if halves else -1, x[..., :count] if count < x.shape[-1] else x
    a, b = part.unflatten(-1, (2, -1) if halves else (-1, 2)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).reshape(part.shape)
    return turned if part is x else torch.cat([turned, x[..., count:]], -1)


@_operator("rotary_pos_embed_binding", "RotaryPosEmbed")
def _rotary(count: int) -> Function:
    return functools.partial(_rotate, count, False)


@_operator("rotary of halves", "RotaryPosEmbed")
def _rotary_of_halves(count: int) -> Function:
    return functools.partial(_rotate, count, True)


@_operator("grad_reduce_square_add_binding", "GradReduceSquareAdd")
def _sum_of_squares() -> Any:
    return lambda x, scale: x.float().square().sum() * scale.reshape(()), popart.DataType.FLOAT


class _CrossEntropy(torch.autograd.Function):
    """Of classes that are split over a group. Labels count from this replica's first class."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, group: Grouping) -> Any:
        x = logits.float()
        x = x - collectives.reduced(x.amax(-1, keepdim=True), _MAX, group)
        powers, picked = x.exp(), torch.where(_hot(labels, x), x, 0).sum(-1)
        total, picked = collectives.reduced(torch.stack([powers.sum(-1), picked]), _ADD, group)
        softmax = (powers / total.unsqueeze(-1)).to(logits.dtype)
        context.save_for_backward(softmax, labels)
        context.mark_non_differentiable(softmax)
        return (total.log() - picked).to(logits.dtype), softmax

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> Any:
        softmax, labels = context.saved_tensors
        return (softmax - _hot(labels, softmax).to(softmax.dtype)) * gradient[:, None], None, None


def _hot(labels: Tensor, scores: Tensor) -> Tensor:
    if scores.dim() != 2 or labels.shape != scores.shape[:1]:
        raise ValueError("it takes logits [samples, classes] and a label for each sample")
    return labels.long()[:, None] == torch.arange(scores.shape[1])


@_operator("crossentropysharded_binding", "CrossEntropySharded")
def _cross_entropy(group: popart.ReplicaGrouping, memory_proportion: float) -> Function:
    _ir.op.checked_proportion(memory_proportion)
    return lambda logits, labels: _CrossEntropy.apply(logits, labels, _group(group))


@_operator("crossentropysharded_wr_binding", "CrossEntropySharded")
def _cross_entropy_within_replica(ipus: Sequence[int]) -> Function:
    def function(*inputs: Tensor) -> list[Tensor]:
        shards = inputs[: len(ipus)]
        loss, softmax = _CrossEntropy.apply(torch.cat(shards, 1), inputs[len(ipus)], Grouping())
        return [loss, *softmax.split([shard.shape[1] for shard in shards], 1)]

    return function


@_operator("layer_norm_distributed_binding", "LayerNormDistributed")
def _layer_norm(epsilon: float, group: popart.ReplicaGrouping) -> Function:
    average = collectives.all_reduce(popart.CollectiveOperator.Mean, _group(group))

    def function(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        mean = average(x.float().mean(1, keepdim=True))
        scale = (average((x - mean).square().mean(1, keepdim=True)) + epsilon).rsqrt()
        return [(x - mean) * scale * weight + bias, mean, scale]

    return function


@_operator("replicated_all_reduce_TP_binding", "ReplicatedAllReduceTP")
def _all_reduce(op: Any, group: popart.ReplicaGrouping, *identical: bool) -> Function:
    return collectives.all_reduce(op, _group(group), *identical)


@_operator("replicated_all_reduce_strided_binding", "ReplicatedAllReduceStrided")
def _all_reduce_strided(op: Any, stride: int, size: int, *identical: bool) -> Function:
    return collectives.all_reduce(op, Grouping(size, stride), *identical)


@_operator("replicated_all_gather_strided_binding", "ReplicatedAllGatherStrided")
def _all_gather_strided(stride: int, size: int) -> Function:
    return lambda x: collectives.all_gather(Grouping(size, stride), (size * x.numel(),))(x)


@_operator("replicated_reduce_scatter_strided_binding", "ReplicatedReduceScatterStrided")
def _reduce_scatter_strided(op: Any, stride: int, size: int, sharded: bool) -> Function:
    return collectives.reduce_scatter(op, Grouping(size, stride))


@_operator("group_quantize_decompress_binding", "GroupQuantizeDecompress")
def _decompress() -> Any:
    def function(packed: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        nibbles = torch.stack([packed >> shift & 15 for shift in (12, 8, 4, 0)], -1).flatten(2)
        return (nibbles.to(scale.dtype) * scale + bias).flatten(1)

    return function, popart.DataType.FLOAT16


@_operator("dense_sparse_matmul_impl", "DenseSparseMatMul", DenseSparseMatMulParams=lambda *xs: xs)
def _sparse_product(parameters: tuple[np.ndarray, np.ndarray, np.ndarray, int]) -> Function:
    values, columns, starts, width = parameters
    dense = np.zeros((len(starts) - 1, width), np.float32)
    np.add.at(
        dense, (np.repeat(np.arange(len(dense)), np.diff(starts.astype(int))), columns), values
    )
    weight = torch.from_numpy(dense)
    return lambda x: x @ weight.to(x.dtype)


@_operator("fp8_mse_scale_impl", "Fp8FindBestScale", Fp8ScalingBiasParams=types.SimpleNamespace)
def _fp8_scale(given: Any) -> Any:
    settings = given.min_fp32_exp_index, given.format_span, given.quantisation_error
    return lambda x: best_scale(x, *settings)[1], popart.DataType.INT32


@_operator("linear_layout_impl", "LinearLayout", LinearLayoutParams=int)
def _layout(batch: int) -> Function:
    return lambda x: x
