"""A data worker that dies is an error, never a hang."""

import os
import signal

import pytest
import torch

import poptorch
from poptorch import DataLoaderMode, SharingStrategy


class Dies(torch.utils.data.Dataset):
    def __init__(self, at):
        self.at, self.main = at, os.getpid()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == self.at and os.getpid() != self.main:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.tensor(index)


@pytest.fixture(autouse=True)
def give_up_on_a_hang():
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the loader hangs"))
    signal.alarm(120)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("at", [0, 21])
@pytest.mark.parametrize(
    ("mode", "workers"),
    [(DataLoaderMode.Sync, 1), (DataLoaderMode.Async, 0), (DataLoaderMode.AsyncRebatched, 1)],
)
def test_a_killed_worker(mode, workers, at):
    forked = None if mode is DataLoaderMode.Sync else {"sharing_strategy": SharingStrategy.Fork}
    seen = []

    def read():
        options = poptorch.Options()
        for batch in poptorch.DataLoader(
            options, Dies(at), 4, num_workers=workers, mode=mode, async_options=forked
        ):
            seen.extend(batch.tolist())

    with pytest.raises((poptorch.Error, RuntimeError), match=r"fetcher|worker"):
        read()
    assert seen == list(range(len(seen))) and len(seen) <= at
