"""AsynchronousDataAccessor."""

import copy
from typing import Any

import torch

from poptorch._data.producer import Source
from poptorch._data.rebatch import count_batches
from poptorch._data.worker import Worker
from poptorch._errors import create_error, require
from poptorch.enums import SharingStrategy


class AsynchronousDataAccessor:
    """Reads any iterable in another process, ahead of its use.

    Tensors arrive through shared memory, and are the caller's to keep. The process's random
    generators are seeded from PyTorch's, so ``torch.manual_seed`` makes a run repeat.

    Args:
        dataset: An iterable, an indexable data set, or a DataLoader in ``Sync`` mode.
        buffer_size: How many items may be ready and waiting.
        miss_sleep_time_in_ms: A hint. The process does not poll: it sleeps until there is room.
        load_indefinitely: Start on the next pass as soon as one has been read.
        early_preload: Fill the buffer at once, without waiting for the first iterator.
        sharing_strategy: How the process starts. All but ``Fork`` pickle ``dataset``, and
            import the main script again, which needs its ``__main__`` guard.
        rebatched_size: Regroup the items' rows into batches of this size. Rows left at the end
            are dropped, unless ``dataset`` is a ``poptorch.DataLoader`` that keeps them.
    """

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        if getattr(dataset, "_accessor", None) is not None:
            raise create_error(
                "The DataLoader already uses an AsynchronousDataAccessor internally. Iterate "
                "over the DataLoader itself, or give it mode=poptorch.DataLoaderMode.Sync."
            )
        require(_is_count(buffer_size), f"buffer_size must be 1 or more, not {buffer_size!r}.")
        require(miss_sleep_time_in_ms >= 0, "miss_sleep_time_in_ms must not be negative.")
        require(
            rebatched_size is None or _is_count(rebatched_size),
            f"rebatched_size must be None or a positive integer, not {rebatched_size!r}.",
        )
        if isinstance(sharing_strategy, str):  # From a file of settings.
            sharing_strategy = SharingStrategy.__members__.get(sharing_strategy, sharing_strategy)
        require(
            sharing_strategy in list(SharingStrategy),
            f"sharing_strategy must be a poptorch.SharingStrategy, not {sharing_strategy!r}.",
        )
        if isinstance(dataset, torch.utils.data.DataLoader):
            dataset = copy.copy(dataset)
            dataset._iterator = None  # Persistent workers belong to the process that made them.
        self.rebatched_size = rebatched_size
        self._source = Source(dataset, rebatched_size, getattr(dataset, "_drop_incomplete", True))
        self._worker = Worker(
            self._source, buffer_size, load_indefinitely, early_preload, sharing_strategy
        )

    def terminate(self) -> None:
        """End the process and its workers now. Collection and exit do so too."""
        self._worker.stop()

    def __len__(self) -> int:
        data = self._source.data
        if not self.rebatched_size:
            return len(data)
        batch_size = getattr(data, "combinedBatchSize", None) or getattr(data, "batch_size", None)
        if batch_size is None:
            raise TypeError("The number of rows is unknown: the data set has no batch_size.")
        rows = len(data) * batch_size
        if isinstance(data, torch.utils.data.DataLoader) and data.batch_size:
            rows = min(rows, count_elements(data))  # The last batch may be short.
        return count_batches(rows, self.rebatched_size, self._source.drop_last)

    def __iter__(self) -> "AsynchronousDataAccessor":
        self._worker.begin_pass()
        return self

    def __next__(self) -> Any:
        return self._worker.next_item()


def count_elements(loader: Any) -> int:
    """How many elements of its data set a DataLoader draws in one pass."""
    iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    return len(loader.dataset if iterable else loader.sampler)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0
