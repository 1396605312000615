"""The pool of virtual IPUs: ids, groups, exclusive attachment, and the real devices behind them.

Byte ``i`` of one file stands for IPU ``i``, and a lease is a POSIX record lock on a range of
bytes. So a group is taken whole or not at all, the kernel frees it when its owner dies, and a
forked child neither inherits nor releases it. (``flock`` would be shared with the child.)
"""

import errno
import fcntl
import itertools
import os
import re
import stat
import struct
import sys
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tremula.errors import DeviceError
from tremula.runtime import launch

if TYPE_CHECKING:
    import torch

_LOCK_FILE = "ipus-v1.lock"
_RETRY_SECONDS = 0.05


class BusyError(DeviceError):
    """The pool has such a device, but somebody holds it. Waiting may help."""


@dataclass(frozen=True)
class Group:
    """What the SDK calls a device: one IPU, or an aligned run of a power of two of them."""

    id: int
    ipus: tuple[int, ...]


def size() -> int:
    return launch.number("TREMULA_IPUS", 64, minimum=1)


def group_size(count: int) -> int:
    """The size of the smallest group that holds ``count`` IPUs."""
    if count < 1:
        raise DeviceError(f"A device has at least one IPU, so {count} cannot be acquired.")
    return 1 << (count - 1).bit_length()


def groups(count: int | None = None) -> list[Group]:
    """All devices, or those that suit ``count`` IPUs. Ids run through singles, pairs, fours..."""
    total = size()
    widths = (1 << power for power in range(total.bit_length()))
    runs = (
        range(first, first + width)
        for width in widths
        for first in range(0, total - width + 1, width)
    )
    every = [Group(number, tuple(run)) for number, run in enumerate(runs)]
    return [each for each in every if count is None or len(each.ipus) == group_size(count)]


def group(device_id: int) -> Group:
    every = groups()
    if not 0 <= device_id < len(every):
        raise DeviceError(
            f"No such device set id: '{device_id}'. The pool of {size()} IPUs has the ids 0 to "
            f"{len(every) - 1}; TREMULA_IPUS sets its size."
        )
    return every[device_id]


def holders(device_id: int | None = None) -> dict[int, int]:
    """For each attached IPU of one device, or of the whole pool, the id of its process."""
    ipus = range(size()) if device_id is None else group(device_id).ipus
    with _guard:
        locks = _current_locks()
        return {ipu: pid for ipu in ipus if (pid := locks.holder(ipu)) is not None}


class Lease:
    """Exclusive use of a device, until it is released or collected, or the process ends."""

    def __init__(self, device: Group, locks: "_Locks") -> None:
        self.id = device.id
        self.ipus = device.ipus
        self._finalizer = weakref.finalize(self, locks.unlock, device.ipus, os.getpid())

    @property
    def devices(self) -> tuple["torch.device", ...]:
        """The real device behind each of ``ipus``."""
        real = real_devices()
        # In a job, every lease starts on the process's first GPU, where its collectives run.
        places = range(len(self.ipus)) if launch.current().count > 1 else self.ipus
        return tuple(real[place % len(real)] for place in places)

    @property
    def held(self) -> bool:
        return self._finalizer.alive

    def release(self) -> None:
        self._finalizer()

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> str:
        raise TypeError("A lease on IPUs cannot be copied or pickled. Detach from the device.")


def acquire(
    count: int,
    *,
    device_id: int | None = None,
    timeout: float = 0,
    waiting: Callable[[BusyError], object] = lambda busy: None,
) -> Lease:
    """Take the first free device for ``count`` IPUs, or the one named, which may be larger.

    Raises BusyError after ``timeout`` seconds, and DeviceError at once if waiting cannot help.
    """
    if device_id is None:
        candidates = groups(count)
        failure = (
            f"Failed to acquire device with {count} IPUs. Ensure that there are sufficient IPUs "
            "available"
        )
        if not candidates:
            raise DeviceError(
                f"{failure}: the pool has {size()}. Set TREMULA_IPUS to {group_size(count)}."
            )
    else:
        candidates = [group(device_id)]
        failure = f"Failed to acquire device with id '{device_id}'"
        if len(candidates[0].ipus) < group_size(count):
            raise DeviceError(
                f"{failure}: it has {len(candidates[0].ipus)} IPUs, and {count} are needed. "
                "Name a larger device, or none."
            )
    deadline = time.monotonic() + timeout
    for attempt in itertools.count():
        with _guard:
            locks = _current_locks()
            for candidate in candidates:
                if locks.try_lock(candidate.ipus):
                    return Lease(candidate, locks)
        if time.monotonic() >= deadline:
            break
        if attempt == 0:
            waiting(BusyError(f"{failure}: {_describe_holders(device_id)}"))
        time.sleep(_RETRY_SECONDS)
    raise BusyError(f"{failure}: {_describe_holders(device_id)}")


def _describe_holders(device_id: int | None) -> str:
    held = holders(device_id)
    owners = ", ".join(
        "this process" if pid == os.getpid() else f"process {pid}"
        for pid in sorted(set(held.values()))
    )
    fix = "enlarge the pool with TREMULA_IPUS" if device_id is None else "name another device"
    return f"{len(held)} IPUs are held by {owners or 'nobody now'}. Detach a model, or {fix}."


def real_devices() -> tuple["torch.device", ...]:
    """What TREMULA_DEVICE chooses. The processes of a job on one host share the GPUs out."""
    import torch

    choice = os.environ.get("TREMULA_DEVICE", "").replace(" ", "") or "auto"
    if not re.fullmatch(r"auto|(cpu|cuda)(:\d+(,(\1:)?\d+)*)?", choice):
        raise DeviceError(
            f"TREMULA_DEVICE must be auto, cpu, cuda or a list such as cuda:0,2, not {choice!r}."
        )
    named = list(dict.fromkeys(map(int, re.findall(r"\d+", choice))))
    if choice.startswith("cpu:"):  # PyTorch copies between these as it does between GPUs.
        return tuple(torch.device("cpu", index) for index in _own_share(named))
    present = torch.cuda.device_count() if choice != "cpu" and torch.cuda.is_available() else 0
    if not present and choice in ("auto", "cpu"):
        return (torch.device("cpu"),)
    chosen = named or list(range(present))
    if not chosen or max(chosen) >= present:
        raise DeviceError(
            f"TREMULA_DEVICE is {choice!r}, but PyTorch sees {present} CUDA devices. "
            "Name GPUs that exist, or set it to auto."
        )
    return tuple(torch.device("cuda", index) for index in _own_share(chosen))


def _own_share(gpus: list[int]) -> list[int]:
    """Shares are equal, because processes that cut their work differently cannot communicate."""
    place = launch.current()
    if len(gpus) <= place.own_gpus:
        return gpus
    if place.local_count is None or place.local_count >= len(gpus):
        return [gpus[place.local_index % len(gpus)]]
    each, idle = divmod(len(gpus), place.local_count)
    if idle and place.local_index == 0:
        warnings.warn(
            f"{place.local_count} processes share {len(gpus)} devices equally, which leaves "
            f"{idle} idle. Start a number on each host that divides {len(gpus)}.",
            stacklevel=1,
        )
    return gpus[place.local_index * each : (place.local_index + 1) * each]


class _Locks:
    """One pool's lock file. It stays open, since closing it would drop all of our locks."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.ours: set[int] = set()  # Record locks do not exclude their own process.

    def try_lock(self, ipus: tuple[int, ...]) -> bool:
        if not self.ours.isdisjoint(ipus):
            return False
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, len(ipus), ipus[0])
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise _unusable(error) from error
        self.ours.update(ipus)
        return True

    def unlock(self, ipus: tuple[int, ...], owner: int) -> None:
        if owner == os.getpid():
            with _guard:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, len(ipus), ipus[0])
                self.ours.difference_update(ipus)

    def holder(self, ipu: int) -> int | None:
        if ipu in self.ours:
            return os.getpid()
        if sys.platform == "linux":
            query = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, ipu, 1, 0)
            reply = fcntl.fcntl(self._descriptor, fcntl.F_GETLK, query)
            kind, _, _, _, pid = struct.unpack("hhqqi4x", reply)
        else:
            query = struct.pack("qqihh", ipu, 1, 0, fcntl.F_WRLCK, os.SEEK_SET)
            reply = fcntl.fcntl(self._descriptor, fcntl.F_GETLK, query)
            _, _, pid, kind, _ = struct.unpack("qqihh", reply)
        return None if kind == fcntl.F_UNLCK else int(pid)


# Re-entrant, because the collector may release a lease while this thread acquires another.
_guard = threading.RLock()
_open_pools: dict[tuple[int, int], _Locks] = {}


def _forget_after_fork() -> None:
    global _guard
    _guard = threading.RLock()
    for locks in _open_pools.values():
        locks.ours.clear()


os.register_at_fork(after_in_child=_forget_after_fork)


def _current_locks() -> _Locks:
    try:
        path = os.path.join(_folder(), _LOCK_FILE)
        if os.path.lexists(path):
            status = os.lstat(path)
            if locks := _open_pools.get((status.st_dev, status.st_ino)):
                return locks
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        os.utime(descriptor)  # Cleaners of temporary folders remove files that look unused.
    except OSError as error:
        raise _unusable(error) from error
    status = os.fstat(descriptor)
    return _open_pools.setdefault((status.st_dev, status.st_ino), _Locks(descriptor))


def _folder() -> str:
    chosen = os.environ.get("TREMULA_POOL_DIR")
    folder = chosen or os.path.join(tempfile.gettempdir(), f"tremula-pool-{os.getuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if not chosen:  # Anybody could have made a folder of that name first.
        status = os.lstat(folder)
        if (
            not stat.S_ISDIR(status.st_mode)
            or status.st_uid != os.getuid()
            or status.st_mode & 0o22
        ):
            raise PermissionError(errno.EACCES, "Not a folder that only you can write to", folder)
    return folder


def _unusable(error: OSError) -> DeviceError:
    return DeviceError(
        f"The IPU pool's lock file cannot be used ({error}). "
        "Set TREMULA_POOL_DIR to a folder of your own on a local disk."
    )
