"""Sharing an indexable data set out between the processes of a distributed run."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, Sampler

from poptorch._errors import create_error


def share_of(length: int, process: int, processes: int, step: int, drop_last: bool) -> range:
    """One process's contiguous range. With ``drop_last``, all get the same number of steps."""
    if not drop_last:
        each, extra = divmod(length, processes)
        start = process * each + min(process, extra)
        return range(start, start + each + (process < extra))
    each = length // (step * processes) * step
    if not each:
        raise create_error(
            f"The data set's {length} elements do not make one step of {step} for each of "
            f"{processes} processes. Use a smaller batch, or drop_last=False."
        )
    return range(process * each, (process + 1) * each)


class _Anywhere(int):
    """An index into the whole data set, where a plain one is an index into the share."""


class Share(Dataset):
    """The part of a data set that one process reads."""

    def __init__(self, dataset: Any, indices: range) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self._locate(index)]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        if read_many := getattr(self.dataset, "__getitems__", None):
            return read_many([self._locate(index) for index in indices])
        return [self[index] for index in indices]

    def _locate(self, index: int) -> int:
        return int(index) if isinstance(index, _Anywhere) else self.indices[index]


class ShuffledShare(Sampler[int]):
    """This process's range of a permutation on which all processes agree.

    The elements that one epoch leaves over are certain to be in the next.
    """

    def __init__(self, length: int, indices: range, used: int, seed: int) -> None:
        """``used`` is the number of elements that all the processes read together."""
        self._length, self._indices, self._used = length, indices, used
        self._seed = seed
        self._start_again()

    def _start_again(self) -> None:
        self._generator = torch.Generator().manual_seed(self._seed)
        self._order = torch.arange(self._length)
        self._left_over, self._shuffles = self._order[:0], 0

    def go_to(self, epoch: int) -> None:
        """Take the order of an epoch. They count from 1, and each depends on the one before."""
        if epoch < self._shuffles:
            self._start_again()
        while self._shuffles < epoch:
            self._reshuffle()
            self._shuffles += 1

    def _reshuffle(self) -> None:
        order = torch.randperm(self._length, generator=self._generator)
        used_last_time = order[~torch.isin(order, self._left_over)]
        self._left_over = used_last_time[: self._length - self._used]
        # Drawn again, or the elements left over last time would tend to come first.
        order = torch.randperm(self._length, generator=self._generator)
        self._order = order[~torch.isin(order, self._left_over)]

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[int]:
        return map(_Anywhere, self._order[self._indices.start : self._indices.stop].tolist())
