"""A data worker that dies is an error, never a hang."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import poptorch
from poptorch import DataLoaderMode, SharingStrategy
from tests.test_robustness.support import fork, status


class Dies(torch.utils.data.Dataset):
    def __init__(self, at):
        self.at, self.main = at, os.getpid()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == self.at and os.getpid() != self.main:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.tensor(index)


@pytest.mark.parametrize("at", [0, 21])
@pytest.mark.parametrize(
    ("mode", "workers"),
    [(DataLoaderMode.Sync, 1), (DataLoaderMode.Async, 0), (DataLoaderMode.AsyncRebatched, 1)],
)
def test_a_killed_worker(mode, workers, at):
    forked = None if mode is DataLoaderMode.Sync else {"sharing_strategy": SharingStrategy.Fork}
    seen = []

    def read():
        settings = {"num_workers": workers, "mode": mode, "async_options": forked}
        try:
            for batch in poptorch.DataLoader(poptorch.Options(), Dies(at), 4, **settings):
                seen.extend(batch.tolist())
        finally:  # PyTorch's handler would report the same death again, at any later line.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def read_until_the_error():
        # A synchronous loader is PyTorch's, which may first notice that the connection is gone.
        with pytest.raises(poptorch.Error if forked else (RuntimeError, OSError, EOFError)):
            read()
        assert seen == list(range(len(seen))) and len(seen) <= at

    assert status(fork(read_until_the_error)) == 0


class Unreadable(Dies):
    def __getitem__(self, index):
        raise ValueError("cannot decode cat13.png\nSee the decoder's manual.")


def test_all_of_a_data_sets_error_reaches_the_host():
    settings = {"sharing_strategy": SharingStrategy.Fork}
    options, mode = poptorch.Options(), DataLoaderMode.Async
    with pytest.raises(poptorch.Error, match=r"(?s)cat13\.png.*manual"):
        list(poptorch.DataLoader(options, Unreadable(0), mode=mode, async_options=settings))


FORK = """
from tests.test_robustness.support import Network, data, fork, status, trainer_of

def train():
    trainer_of(Network())[0](*data(4))

train()
raise SystemExit(status(fork(train)))
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="eager PyTorch cannot either, with a GPU")
def test_a_forked_child_can_train():
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", FORK], cwd=root, timeout=120).returncode == 0
