"""What the collectives compute, in PyTorch, and their gradients."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from popart._enums import CollectiveOperator as Operator
from popxl.ops.utils import choice
from tremula.ops import primitives
from tremula.plan import Grouping

CollectiveOps = Literal["add", "mean", "mul", "min", "max", "and", "or", "square_add"]
_OPERATORS = {
    "add": Operator.Add,
    "mean": Operator.Mean,
    "mul": Operator.Mul,
    "min": Operator.Min,
    "max": Operator.Max,
    "and": Operator.LogicalAnd,
    "or": Operator.LogicalOr,
    "square_add": Operator.SquareAdd,
}
_OF_MEMBERS: dict[Operator, Callable[[Tensor, int], Tensor]] = {
    Operator.Mul: torch.prod,
    Operator.Min: torch.amin,
    Operator.Max: torch.amax,
    Operator.LogicalAnd: torch.all,
    Operator.LogicalOr: torch.any,
}


def to_collective_op(op: str) -> Operator:
    return choice("op", op, _OPERATORS)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, forward: Any, backward: Any) -> Tensor:
        context.backward_function = backward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.backward_function(gradient), None, None


def paired(forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> Any:
    """``forward``, with ``backward`` as its gradient. What is right depends on the loss."""
    return lambda x: _WithGradient.apply(x, forward, backward) if x.requires_grad else forward(x)


def stacked(x: Tensor, group: Grouping) -> Tensor:
    if group.size == 1:
        return x.unsqueeze(0)
    return primitives.gather_replicas(x, group.size, group.stride)


def combined(members: Tensor, op: Operator) -> Tensor:
    """Along the first axis."""
    if op in _OF_MEMBERS:
        return _OF_MEMBERS[op](members, 0)
    total = (members * members if op is Operator.SquareAdd else members).sum(0)
    return total / len(members) if op is Operator.Mean else total


def reduced(x: Tensor, op: Operator, group: Grouping) -> Tensor:
    if op is Operator.Local:
        return x
    if op in _OF_MEMBERS or x.dtype == torch.bool:
        return combined(stacked(x, group), op)
    x = x * x if op is Operator.SquareAdd else x
    total = x if group.size == 1 else primitives.sum_replicas(x, group.size, group.stride)
    return total * (1 / group.size) if op is Operator.Mean and group.size > 1 else total


def all_reduce(
    op: Operator, group: Grouping, identical_inputs: bool = False, identical_gradients: bool = False
) -> Any:
    """What is the same on all replicas already passes as it is, in either direction."""

    def direction(identical: bool) -> Callable[[Tensor], Tensor]:
        return torch.clone if identical else lambda x: reduced(x, op, group)

    linear = op in (Operator.Add, Operator.Mean)
    return paired(
        direction(identical_inputs), direction(identical_gradients) if linear else no_gradient
    )


def no_gradient(gradient: Tensor) -> Tensor:
    raise RuntimeError("it is defined only for the sums and means that say where their loss is")


def joined(x: Tensor, group: Grouping, count: int) -> Tensor:
    """The first ``count`` elements of the members' tensors, flat."""
    flat = stacked(x, group).flatten()
    return flat if len(flat) == count else flat[:count]


def own_shard(x: Tensor, group: Grouping, length: int | None = None) -> Tensor:
    """Flat, and padded with zeros so that all are equally long."""
    flat = x.flatten()
    length = length or -(-len(flat) // group.size)
    if padding := length * group.size - len(flat):
        flat = F.pad(flat, (0, padding))
    if group.size == 1:
        return flat
    return primitives.own_row(flat.reshape(group.size, length), group.size, group.stride)


def all_gather(group: Grouping, shape: tuple[int, ...]) -> Any:
    """The gradient is this replica's part, unsummed: all are taken to have the same loss."""

    def gather(x: Tensor) -> Tensor:
        return paired(
            lambda own: joined(own, group, torch.Size(shape).numel()).reshape(shape),
            lambda gradient: own_shard(gradient, group, x.numel()).reshape(x.shape),
        )(x)

    return gather


def reduce_scatter(op: Operator, group: Grouping) -> Any:
    def scatter(x: Tensor) -> Tensor:
        def backward(gradient: Tensor) -> Tensor:
            return joined(gradient, group, x.numel()).reshape(x.shape)

        return paired(
            lambda own: own_shard(reduced(own, op, group), group),
            backward if op is Operator.Local else no_gradient,
        )(x)

    return scatter
