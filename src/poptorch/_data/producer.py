"""The program of an asynchronous accessor's process.

The process makes passes over its source, numbered from 0, and sends each item as a Message,
with its tensors in shared memory. The host answers with the number of the pass that it wants,
whenever that changes and whenever it has made room for another item.
"""

import contextlib
import enum
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.multiprocessing  # Teaches pipes to pass tensors through shared memory.
from torch.utils.data import DataLoader

from poptorch._data import rebatch
from tremula.capture.containers import flatten, rebuild

NOT_STARTED = -1
"""The pass that the host wants before it has made an iterator."""


class Kind(enum.Enum):
    ITEM = enum.auto()
    END = enum.auto()
    ERROR = enum.auto()


class Message(NamedTuple):
    kind: Kind
    pass_number: int
    content: Any = None
    position: bytes | None = None
    """A DataLoader's, with a pass's first item and with its end."""


class Slots:
    """A ring of shared flags, one for each item that may be waiting for the host."""

    def __init__(self, size: int) -> None:
        self.indices_mem = torch.zeros(size, dtype=torch.bool).share_memory_()
        self._next = 0  # Each side has its own.

    def next_is_free(self) -> bool:
        return not self.indices_mem[self._next]

    def advance(self, *, full: bool) -> None:
        self.indices_mem[self._next] = full
        self._next = (self._next + 1) % len(self.indices_mem)


@dataclass(frozen=True)
class Source:
    """Any iterable, or anything with a length and items, and how to rebatch it."""

    data: Any
    rebatched_size: int | None
    drop_last: bool

    def __iter__(self) -> Iterator[Any]:
        data = self.data
        if hasattr(data, "__iter__") or not hasattr(data, "__len__"):
            items = iter(data)
        else:
            items = (data[index] for index in range(len(data)))
        if self.rebatched_size:
            items = rebatch.resize(items, self.rebatched_size, self.drop_last)
        return map(self._shared, items)

    def _shared(self, item: Any) -> Any:
        """The host may keep or change an item, so it must share no memory with the data set."""
        collated = isinstance(self.data, DataLoader) and self.data.batch_sampler is not None
        return rebuild(
            item,
            (
                tensor if collated and tensor.is_shared() else _copy_to_shared_memory(tensor)
                for tensor in flatten(item)
            ),
        )


def _copy_to_shared_memory(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    return torch.empty_like(tensor).share_memory_().copy_(tensor.detach())


@dataclass(frozen=True)
class Settings:
    load_indefinitely: bool
    early_preload: bool
    seed: int
    start_method: str | None
    """The host's, for a DataLoader's own workers. None is the platform's default."""


def main(source: Source | Path, settings: Settings, slots: Slots, host: Connection) -> None:
    _set_up_process(settings)
    try:
        if isinstance(source, Path):
            with source.open("rb") as file:
                source = pickle.load(file)
        assert isinstance(source, Source)
        if getattr(source.data, "_resuming", False):  # The generators to restore are ours.
            source.data.load_state_dict(source.data._position)
        _Producer(source, settings, slots, host).run()
    except Exception as error:
        # A DataLoader's handler would raise again for each further worker that dies.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with contextlib.suppress(OSError, EOFError):
            reason = "".join(traceback.format_exception_only(error)).strip()
            host.send(Message(Kind.ERROR, NOT_STARTED, (reason, traceback.format_exc())))
            while True:  # The host still has to collect the earlier items' memory from here.
                host.recv()


def _set_up_process(settings: Settings) -> None:
    # In a group of its own, the process can be killed together with its workers.
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # What Ctrl-C stops is for the host to decide.
    signal.signal(signal.SIGTERM, _leave)
    threading.Thread(target=_die_with_host, daemon=True).start()
    multiprocessing.set_start_method(settings.start_method, force=True)
    torch.set_num_threads(1)
    torch.manual_seed(settings.seed)
    random.seed(settings.seed)
    np.random.seed(settings.seed % 2**32)


def _leave(*_: object) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    sys.exit(0)


def _die_with_host() -> None:
    host = multiprocessing.parent_process()
    assert host is not None
    host.join()
    os.killpg(os.getpid(), signal.SIGKILL)


class _Producer:
    def __init__(self, source: Source, settings: Settings, slots: Slots, host: Connection) -> None:
        self._source, self._settings, self._slots, self._host = source, settings, slots, host
        self._wanted = NOT_STARTED

    def run(self) -> None:
        lead = 1 if self._settings.load_indefinitely else 0
        number = 0
        while True:
            self._make_pass(number)
            number += 1
            while number > self._wanted + lead:
                self._listen()

    def _make_pass(self, number: int) -> None:
        for count, item in enumerate(self._source):
            self._slots.advance(full=True)
            self._host.send(Message(Kind.ITEM, number, item, None if count else self._position()))
            while self._host.poll() or self._must_wait():
                self._listen()
            if self._wanted > number:
                return
        self._host.send(Message(Kind.END, number, None, self._position()))

    def _position(self) -> bytes | None:
        """By value, or each generator's state would take a block of shared memory."""
        data = self._source.data
        return pickle.dumps(data.state_dict()) if hasattr(data, "combinedBatchSize") else None

    def _must_wait(self) -> bool:
        too_early = self._wanted == NOT_STARTED and not self._settings.early_preload
        return too_early or not self._slots.next_is_free()

    def _listen(self) -> None:
        self._wanted = self._host.recv()
