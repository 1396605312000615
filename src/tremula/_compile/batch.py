"""One call's arguments: how they are split, and how the results of the parts are joined."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula._compile.structure import Leaves, flatten, loss_in, rebuild


class Batch:
    __slots__ = ("args", "form", "kwargs", "leaves", "whole")

    def __init__(self, args: Any, kwargs: dict[str, Any], whole: Container[int]) -> None:
        """``whole`` has the ids of tensors that are weights, and not data."""
        self.args, self.kwargs, self.whole = args, kwargs, whole
        self.leaves = Leaves([], [])
        self.form = flatten((args, kwargs) if kwargs else args, self.leaves, whole)

    def arguments(self, tensors: Any, values: Any) -> tuple[Any, dict[str, Any]]:
        """The same arguments, with other leaves."""
        rebuilt = rebuild(self.form, iter(tensors), iter(values))
        return rebuilt if self.kwargs else (rebuilt, {})

    def rows(self) -> int:
        sizes = {x.shape[0] for x in self.leaves.tensors if x.dim()}
        if len(sizes) != 1:
            found = f"theirs are {sorted(sizes)}" if sizes else "there are none"
            raise ValueError(
                "To be split, the tensors among the arguments must have one length along their "
                f"first axis, but {found}. Let the function take what is not part of the batch "
                "from its closure, or from a module."
            )
        return sizes.pop()

    def fitting(self, count: int) -> int:
        """``count`` parts, or fewer if some would be empty."""
        return max(min(count, self.rows()), 1) if count > 1 else 1

    def split(self, count: int) -> list["Batch"]:
        """Parts whose lengths differ by one at most. Each gets the scalars as they are."""
        if count == 1:
            return [self]
        pieces = [x.tensor_split(count) if x.dim() else [x] * count for x in self.leaves.tensors]
        values = self.leaves.values
        return [
            Batch(*self.arguments(row, values), self.whole) for row in zip(*pieces, strict=True)
        ]


def joined(stacked: Tensor, axes: int, is_loss: bool) -> Tensor:
    """One result from those of the micro-batches, which lie along the first ``axes``."""
    if stacked.dim() > axes and not is_loss:
        return stacked.flatten(0, axes)
    fractional = stacked.is_floating_point() or stacked.is_complex()
    return (stacked.mean if fractional else stacked.sum)(tuple(range(axes)))


def join(results: Sequence[Any], training: bool) -> Any:
    """Rows follow each other, fractions are averaged, and counts are added up."""
    if len(results) == 1:
        return results[0]
    parts = [Leaves([], []) for _ in results]
    *_, form = map(flatten, results, parts)
    loss, tensors = loss_in(results[-1]) if training else None, []
    for column in zip(*(part.tensors for part in parts), strict=True):
        if column[-1].dim() and column[-1] is not loss:
            tensors.append(torch.cat(column))
        else:
            tensors.append(joined(torch.stack(column), 1, True))
    return rebuild(form, iter(tensors), iter(parts[-1].values))


def detached(result: Any) -> Any:
    leaves = Leaves([], [])
    form = flatten(result, leaves)
    if not any(x.requires_grad for x in leaves.tensors):
        return result
    copies = {id(x): x.detach() for x in leaves.tensors}
    return rebuild(form, (copies[id(x)] for x in leaves.tensors), iter(leaves.values))
