"""Joining and cutting batches of any structure along their first axis."""

import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from poptorch._errors import create_error
from tremula.capture.containers import children, custom_parser, flatten, rebuild


def count_batches(items: int, size: int, drop_last: bool) -> int:
    return items // size if drop_last else -(-items // size)


def join(batches: Iterable[Any], count: int, drop_last: bool) -> Iterator[Any]:
    """Join each ``count`` consecutive batches into one."""
    remaining = _alike(batches)
    while group := list(itertools.islice(remaining, count)):
        if len(group) < count and drop_last:
            return
        yield _concatenate(group[0], [flatten(batch) for batch in group])


def resize(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    """The same rows in the same order, ``size`` to a batch."""
    pieces: list[list[torch.Tensor]] = []
    filled = 0
    for batch in _alike(batches):
        tensors = flatten(batch)
        rows, start = _rows(tensors), 0
        while start < rows:
            taken = min(rows - start, size - filled)
            # Copied, because the source may refill its tensors before this batch is complete.
            pieces.append([tensor[start : start + taken].clone() for tensor in tensors])
            start, filled = start + taken, filled + taken
            if filled == size:
                yield _concatenate(batch, pieces)
                pieces, filled = [], 0
    if pieces and not drop_last:
        yield _concatenate(batch, pieces)


def _concatenate(template: Any, pieces: list[list[torch.Tensor]]) -> Any:
    if len(pieces) == 1:
        return rebuild(template, pieces[0])
    return rebuild(template, [torch.cat(column) for column in zip(*pieces, strict=True)])


def _rows(tensors: list[torch.Tensor]) -> int:
    if len({tensor.shape[:1] for tensor in tensors}) != 1 or tensors[0].ndim == 0:
        raise create_error(
            "Rebatching needs tensors that all have the batch as their first axis, but a batch "
            f"has the shapes {[tuple(tensor.shape) for tensor in tensors]}. "
            "Use DataLoaderMode.Sync, or give each tensor a batch axis."
        )
    return len(tensors[0])


def _alike(batches: Iterable[Any]) -> Iterator[Any]:
    """Only tensors are joined, so anything else must be the same in every batch."""
    expected = None
    for batch in batches:
        others = list(_other_values(batch))
        if expected is None:
            expected = others
        elif others != expected:
            raise create_error(
                "Batches that differ in values other than tensors cannot be joined. Return "
                "tensors from the data set or, for a class of your own, call "
                "poptorch.registerCustomArgParser() in the module that defines it."
            )
        yield batch


def _other_values(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor) or custom_parser(value) is not None:
        return
    if (items := children(value)) is None:
        yield pickle.dumps(value)  # Unlike the values, these compare for arrays and NaN too.
        return
    yield list(items)
    for item in items.values():
        yield from _other_values(item)
