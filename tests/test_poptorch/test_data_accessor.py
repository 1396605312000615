"""AsynchronousDataAccessor's process: what it delivers, how it fails, and that it goes away."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import poptorch
from poptorch import SharingStrategy

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def forked(dataset, **kwargs):
    kwargs["sharing_strategy"] = SharingStrategy.Fork
    return poptorch.AsynchronousDataAccessor(dataset, **kwargs)


class Computed:
    def __init__(self, length, compute):
        self.length, self.compute = length, compute

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.compute(index)


def process_ids(length=1000):
    """Batches of (DataLoader worker's id, accessor's id), read by two workers."""
    dataset = Computed(length, lambda _: torch.tensor([os.getpid(), os.getppid()]))
    return DataLoader(dataset, num_workers=2)


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start_with_workers():
    accessor = forked(process_ids())
    (first, parent), (second, _) = (next(accessor)[0].tolist() for _ in range(2))
    assert all(map(running, (parent, first, second)))
    return accessor, [parent, first, second]


@pytest.mark.parametrize("strategy", list(SharingStrategy), ids=lambda strategy: strategy.name)
def test_every_sharing_strategy(strategy):
    data = torch.randn(10, 3).half()
    loader = poptorch.DataLoader(
        poptorch.Options(),
        TensorDataset(data),
        batch_size=2,
        num_workers=1,
        shuffle=True,
        generator=torch.Generator().manual_seed(1),
        mode=poptorch.DataLoaderMode.Async,
        async_options={"sharing_strategy": strategy},
    )
    plain = DataLoader(data, 2, shuffle=True, generator=torch.Generator().manual_seed(1))
    assert torch.equal(torch.cat([batch for (batch,) in loader]), torch.cat(list(plain)))


@pytest.mark.parametrize("load_indefinitely", [True, False])
@pytest.mark.parametrize("buffer_size", [1, 3, 20])
def test_every_iterator_starts_at_the_beginning(load_indefinitely, buffer_size):
    accessor = forked(torch.arange(6), load_indefinitely=load_indefinitely, buffer_size=buffer_size)
    for count in [0, 2, 6, 7, 0, 7, 1, 5, 7]:
        taken = [int(item) for _, item in zip(range(count), accessor, strict=False)]
        assert taken == list(range(min(count, 6)))
    assert next(accessor, None) is None


@pytest.mark.parametrize(("early_preload", "expected"), [(True, 4), (False, 1)])
def test_reading_ahead_is_bounded(early_preload, expected):
    reads = torch.zeros((), dtype=torch.int64).share_memory_()
    accessor = forked(
        Computed(99, lambda _: reads.add_(1)), buffer_size=4, early_preload=early_preload
    )
    eventually(lambda: reads >= expected)
    assert reads == expected
    assert [int(next(accessor)) for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    eventually(lambda: reads >= 10)
    accessor.terminate()
    assert reads == 10


def test_items_belong_to_the_caller():
    buffer = torch.zeros(2)
    accessor = forked(Computed(8, buffer.fill_))
    assert [item.tolist() for item in list(accessor)] == [[n, n] for n in range(8)]
    data = torch.arange(4.0).share_memory_()
    for item in forked(data):
        item.zero_()
    assert data.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("drop_last", [True, False])
def test_rebatching_a_loader_that_has_been_used(drop_last):
    loader = poptorch.DataLoader(poptorch.Options(), range(11), num_workers=1, drop_last=drop_last)
    assert len(list(loader)) == 11
    accessor = forked(loader, rebatched_size=4)
    expected = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]][: 3 - drop_last]
    assert [batch.tolist() for batch in accessor] == expected
    assert len(accessor) == len(expected)


def test_a_broken_or_empty_data_set_fails_at_once():
    with pytest.raises(poptorch.Error, match=r"failed to start.*ZeroDivisionError"):
        forked(Computed(3, lambda index: 1 / index))
    with pytest.raises(poptorch.Error, match="empty"):
        forked([])
    with pytest.raises(poptorch.Error, match=r"cannot be pickled.*Fork"):
        poptorch.AsynchronousDataAccessor(Computed(3, lambda index: index))


def test_a_later_error_comes_after_the_good_items():
    accessor = forked(Computed(5, lambda index: torch.tensor(6 // (2 - index))))
    assert [int(next(accessor)) for _ in range(2)] == [3, 6]
    with pytest.raises(poptorch.Error, match="ZeroDivisionError"):
        next(accessor)
    with pytest.raises(poptorch.Error, match="terminated"):
        iter(accessor)


@pytest.mark.parametrize("victim", [0, 1], ids=["accessor", "worker"])
def test_a_killed_process_is_an_error(victim):
    accessor, pids = start_with_workers()
    os.kill(pids[victim], signal.SIGKILL)
    with pytest.raises(poptorch.Error, match="data fetcher"):
        list(iter(lambda: next(accessor), None))
    eventually(lambda: not any(map(running, pids)))


def test_terminate_and_collection_leave_no_process():
    accessor, pids = start_with_workers()
    accessor.terminate()
    accessor.terminate()
    accessor, more = start_with_workers()
    del accessor
    eventually(lambda: not any(map(running, pids + more)))


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"], ids=["exit", "killed"])
def test_no_process_outlives_the_program(ending):
    program = (
        "import os, runpy, sys\n"
        "accessor, pids = runpy.run_path(sys.argv[1])['start_with_workers']()\n"
        f"print(*pids, flush=True)\n{ending}"
    )
    command = [sys.executable, "-W", "ignore", "-c", program, __file__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    pids = result.stdout.split()
    assert (len(pids), result.stderr) == (3, "")
    eventually(lambda: not any(map(running, pids)))
