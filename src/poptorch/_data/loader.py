"""DataLoader."""

import copy
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import IterableDataset

from poptorch._data import partition, position, rebatch
from poptorch._data.accessor import AsynchronousDataAccessor, count_elements
from poptorch._data.worker import start_method
from poptorch._errors import create_error, require
from poptorch._logging import logger
from poptorch.enums import DataLoaderMode
from poptorch.options import Options


class DataLoader(torch.utils.data.DataLoader):
    """PyTorch's DataLoader, yielding as much data as one call of a model takes.

    That is ``batch_size`` x device iterations x gradient accumulation x replicas (or groups of
    replicas, where they share their input).

    Args:
        options: The options that the model will have. This freezes them.
        dataset: An indexable or an iterable data set.
        batch_size: The micro-batch size, or None if the data set yields whole batches.
        shuffle: Draw a new order for each pass. Several processes need ``randomSeed`` for it.
        num_workers: The number of processes that read the data set.
        drop_last: Leave out a final batch that is too small for the model.
        persistent_workers: Keep the workers between passes. By default they are kept.
        auto_distributed_partitioning: Give each process its own part of the data set.
        mode: ``Async`` reads ahead through an AsynchronousDataAccessor. ``AsyncRebatched`` also
            assembles the batches there, so that workers' leftovers are not lost.
        async_options: Arguments for the AsynchronousDataAccessor.
        rebatched_worker_size: With ``AsyncRebatched``, the size of the workers' batches.
        batch_sampler: Yields the indices of each micro-batch.
        **kwargs: Further arguments for PyTorch's DataLoader.
    """

    _accessor: AsynchronousDataAccessor | None = None
    _resuming = False

    def __init__(
        self,
        options: Options,
        dataset: torch.utils.data.Dataset,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        require(isinstance(options, Options), "The first argument must be a poptorch.Options.")
        require(mode in list(DataLoaderMode), f"mode must be a DataLoaderMode, not {mode!r}.")
        require(
            "rebatched_size" not in (async_options or {}),
            "You cannot manually specify the rebatched_size in async_options. "
            "Use DataLoaderMode.AsyncRebatched.",
        )
        partitioned = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        iterable = isinstance(dataset, IterableDataset)
        if batch_sampler is not None:
            _check_batch_sampler(batch_size, shuffle, partitioned, rebatched_worker_size)
            batch_size = getattr(batch_sampler, "batch_size", None) or 1
        if iterable and num_workers > 1 and "worker_init_fn" not in kwargs:
            logger.warning(
                "IterableDataset used with num_workers=%d but no worker_init_fn specified: "
                "unless it consults get_worker_info(), each worker will return every element.",
                num_workers,
            )

        options._freeze()
        micro_batches = (
            options.device_iterations
            * options.Training.gradient_accumulation
            * (options.replication_factor // options.input_group_size)
        )
        combined = None if batch_size is None else batch_size * micro_batches
        self._options = options
        self._combined_batch_size = combined
        self._drop_incomplete = bool(drop_last)
        self._batches_to_join = 1 if batch_sampler is None else micro_batches
        self._rebatched_size = None
        self._position: dict[str, Any] = {"epoch": 0, "taken": 0, "start": None}
        self._async_options = async_options or {}
        if (
            num_workers
            and kwargs.get("multiprocessing_context") is None
            and start_method() == "fork"
        ):
            kwargs["multiprocessing_context"] = "fork"

        if partitioned:
            dataset, sampler = _partition(dataset, options, combined, bool(shuffle), drop_last)
            if sampler is not None:
                if kwargs.get("sampler") is not None:
                    raise ValueError("sampler option is mutually exclusive with shuffle")
                kwargs["sampler"], shuffle = sampler, False

        # PyTorch's loader makes the batches itself, unless we join or resize smaller ones.
        if batch_sampler is not None:
            kwargs.update(batch_sampler=batch_sampler)
        elif combined is not None and _rebatches(mode, drop_last):
            worker_size = combined if rebatched_worker_size is None else rebatched_worker_size
            require(
                worker_size <= combined,
                f"The rebatched_worker_size ({worker_size}) must be <= to the combined batch "
                f"size ({combined})",
            )
            if iterable or worker_size < combined:
                self._rebatched_size, drop_last = combined, False
            kwargs.update(batch_size=worker_size, drop_last=drop_last)
        else:
            kwargs.update(batch_size=combined, drop_last=drop_last)
        super().__init__(
            dataset,
            shuffle=shuffle,
            num_workers=num_workers,
            persistent_workers=num_workers > 0
            if persistent_workers is None
            else persistent_workers,
            **kwargs,
        )
        if not self._drop_incomplete and not iterable and combined is not None:
            self._warn_of_short_batch(combined)

        if mode != DataLoaderMode.Sync:
            self._accessor = AsynchronousDataAccessor(self._plain_copy(), **self._async_options)
        elif async_options or rebatched_worker_size:
            logger.info("DataLoaderMode.Sync does not use async_options or rebatched_worker_size.")

    @property
    def combinedBatchSize(self) -> int | None:
        """How many elements one call of the model takes. None if ``batch_size`` was None."""
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        return self._options

    def terminate(self) -> None:
        """End an asynchronous loader's processes. In ``Sync`` mode there is nothing to do."""
        if self._accessor is not None:
            self._accessor.terminate()

    def state_dict(self) -> dict[str, Any]:
        """Where the loader has got to, with the random generators that decide what follows."""
        if self._accessor is not None:
            return self._accessor._worker.position()
        return {**self._position, "now": position.read_generators(self), "of": self._identity()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iterator carry on from a ``state_dict()``. In ``Sync`` mode, this also
        restores the global generators of PyTorch, NumPy and Python."""
        if state.get("of") != self._identity():
            raise create_error(
                f"This DataLoader has {self._identity()}, but the state is from one with "
                f"{state.get('of')}. Make the loader as it was then, or start a new epoch."
            )
        self._position, self._resuming = dict(state), True
        if self._accessor is not None:
            self._accessor.terminate()
            with torch.random.fork_rng([]):  # The uninterrupted run drew no second seed.
                self._accessor = AsynchronousDataAccessor(self._plain_copy(), **self._async_options)
        elif state["now"] is not None:
            position.write_generators(self, state["now"])

    def _identity(self) -> dict[str, int | None]:
        sized = not isinstance(self.dataset, IterableDataset) and isinstance(self.dataset, Sized)
        length = len(self.dataset) if sized else None  # type: ignore[arg-type]
        return {"elements": length, "combinedBatchSize": self._combined_batch_size}

    def __len__(self) -> int:
        if self._rebatched_size:
            items, size = count_elements(self), self._rebatched_size
        else:
            items, size = super().__len__(), self._batches_to_join
        return rebatch.count_batches(items, size, self._drop_incomplete)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._accessor is not None:
            return iter(self._accessor)
        resuming, self._resuming = self._resuming, False
        if resuming:
            self._restart_workers()
            if self._position["start"] is not None:
                return position.replay(self, self._position, self._begin)
        start = position.read_generators(self)
        self._position = {"epoch": self._position["epoch"] + 1, "taken": 0, "start": start}
        return position.Pass(self._begin(), self._position)

    def _restart_workers(self) -> None:
        """Starting persistent workers draws a seed, but only in the first epoch."""
        self._iterator = None
        if self.persistent_workers and self._position["epoch"] > bool(self._position["start"]):
            now = position.read_generators(self)
            super().__iter__()
            position.write_generators(self, now)

    def _begin(self) -> Iterator[Any]:
        if isinstance(self.sampler, partition.ShuffledShare):
            self.sampler.go_to(self._position["epoch"])
        batches = super().__iter__()
        if self._rebatched_size:
            return rebatch.resize(batches, self._rebatched_size, self._drop_incomplete)
        if self._batches_to_join > 1:
            return rebatch.join(batches, self._batches_to_join, self._drop_incomplete)
        return batches

    def _plain_copy(self) -> "DataLoader":
        """For the other process, where a subclass's ``__iter__`` must not run a second time."""
        plain = copy.copy(self)
        plain.__class__, plain._accessor = DataLoader, None
        return plain

    def _warn_of_short_batch(self, combined: int) -> None:
        try:
            if self.batch_size is None:
                short = super().__len__() % self._batches_to_join
            else:
                short = count_elements(self) % combined
        except (TypeError, NotImplementedError):  # A sampler need not have a length.
            short = self._batches_to_join > 1
        if short:
            logger.warning(
                "The data is not divisible by the number of elements processed per step (%d) and "
                "drop_last=False, so the last batch can be smaller than a compiled model "
                "accepts. Pad it, or use drop_last=True.",
                combined,
            )


def _rebatches(mode: DataLoaderMode, drop_last: bool) -> bool:
    return mode == DataLoaderMode.AsyncRebatched or (mode == DataLoaderMode.Async and not drop_last)


def _check_batch_sampler(
    batch_size: int | None, shuffle: bool | None, partitioned: bool, worker_size: int | None
) -> None:
    conflicts = {
        "batch_size, shuffle": batch_size != 1 or shuffle,
        "auto_distributed_partitioning=True": partitioned,
        "rebatched_worker_size": worker_size is not None,
    }
    for others, given in conflicts.items():
        if given:
            raise create_error(f"`batch_sampler` option is mutually exclusive with {others}.")


def _partition(
    dataset: Any, options: Options, step: int | None, shuffle: bool, drop_last: bool
) -> tuple[partition.Share, partition.ShuffledShare | None]:
    by_hand = "Share the data out yourself, and pass auto_distributed_partitioning=False."
    require(
        not isinstance(dataset, IterableDataset),
        f"auto_distributed_partitioning not supported for IterableDataset. {by_hand}",
    )
    require(
        step is not None,
        f"batch_size=None not allowed when using auto_distributed_partitioning. {by_hand}",
    )
    require(
        not shuffle or options.exists("random_seed"),
        "When using auto_distributed_partitioning you must set poptorch.Options.randomSeed(), "
        "so that all processes shuffle alike.",
    )
    assert step is not None
    process, processes = options.Distributed.processId, options.Distributed.numProcesses
    indices = partition.share_of(len(dataset), process, processes, step, drop_last)
    share = partition.Share(dataset, indices)
    if not shuffle:
        return share, None
    used = len(indices) * processes if drop_last else len(dataset)
    return share, partition.ShuffledShare(len(dataset), indices, used, options.random_seed)
