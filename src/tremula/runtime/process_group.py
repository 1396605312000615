"""Joins the processes that a launcher started, and gives out groups of them."""

import atexit
import functools
import os
import socket
import threading
import zlib
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tremula.errors import DeviceError
from tremula.plan import Grouping
from tremula.runtime import cores, launch, network, pool

_CONNECT_TIMEOUT = timedelta(minutes=10)


@dataclass
class _Job:
    """What we add to torch.distributed's default group, whoever started that."""

    world: Any
    groups: dict[tuple[Grouping, str], Any] = field(default_factory=dict)
    fewest_devices: int = 1


_guard = threading.Lock()
_job = _Job(None)
_started_by: int | None = None
"""The id of the process in which we, and not the user, started the default group."""


def ensure(index: int, count: int) -> None:
    """Join the group as process ``index`` of ``count``, unless that has been done.

    CPU tensors travel by gloo. CUDA tensors travel by NCCL if every process has its own GPU,
    and otherwise by gloo too. A process on its own needs no group, and gets none.
    """
    if count == 1:
        return
    with _guard:
        if dist.is_initialized():
            _require_place(index, count, dist.get_rank(), dist.get_world_size())
        else:
            _start(_place(index, count))
        if _job.world is not dist.group.WORLD:
            _compare_resources()


def group(grouping: Grouping | None = None, backend: str = "gloo") -> Any:
    """This process's group, of all by default. All must first ask for a grouping together.

    It is never the default group, which belongs to the user, and may have NCCL only.
    """
    count = dist.get_world_size()
    grouping = grouping or Grouping(count)
    if (grouping, backend) not in _job.groups:
        every = sorted({grouping.members(index) for index in range(count)}, key=min)
        _job.groups[grouping, backend], _ = dist.new_subgroups_by_enumeration(
            [list(members) for members in every], _timeout(), backend
        )
    return _job.groups[grouping, backend]


def route(
    x: torch.Tensor, grouping: Grouping | None = None, gpu: torch.device | None = None
) -> tuple[torch.Tensor, Any]:
    """``x`` where it can be sent from, and the group that sends it.

    Some of gloo's collectives crash on CUDA tensors, so without NCCL they go through the host.
    """
    if x.is_cuda and "nccl" in dist.get_backend_config():
        return x.to(gpu or x.device), group(grouping, "nccl")
    return x.cpu(), group(grouping)


def fewest_devices() -> int:
    """The number of real devices that every process has."""
    return _job.fewest_devices


def shut_down() -> None:
    """Leave the group, if ``ensure`` started it."""
    global _job, _started_by
    if _started_by == os.getpid() and dist.is_initialized():
        dist.destroy_process_group()
        _job = _Job(None)
    _started_by = None


def _timeout() -> timedelta:
    """Long, because one process may validate or compile while the others wait for it."""
    return timedelta(seconds=launch.number("TREMULA_DISTRIBUTED_TIMEOUT", 7200, minimum=1))


def _start(place: launch.Launch) -> None:
    global _started_by
    index, count, timeout = place.index, place.count, _timeout()
    host, port = _meeting_point(place)
    own_address = network.LOOPBACK if place.single_host else _own_address(host)
    for name, value in network.socket_environment(own_address).items():
        os.environ.setdefault(name, value)  # Groups that are made later read these too.
    try:
        server = _open_store(place, host, port, min(timeout, _CONNECT_TIMEOUT))
        server.set_timeout(timeout)
        # The store keeps the keys of earlier groups, and of a script's earlier programs.
        generation = server.add(f"tremula/{place.job}/joins/{index}", 1)
        store = dist.PrefixStore(f"tremula/{place.job}/{generation}", server)
        backend = _choose_backend(store, place)
        dist.init_process_group(backend, store=store, rank=index, world_size=count, timeout=timeout)
        _compare_resources()  # Process 0 may hold the store, and must stay until all connect.
    except (OSError, RuntimeError) as error:
        raise DeviceError(
            f"Process {index} of {count} could not meet the others at {host}:{port} ({error}). "
            "Check that all have started, or choose another MASTER_ADDR or MASTER_PORT."
        ) from error
    _started_by = os.getpid()
    atexit.unregister(shut_down)
    atexit.register(shut_down)


def _compare_resources() -> None:
    """Learn how many devices the others have, and divide the cores that they share with us."""
    global _job
    _job = _Job(dist.group.WORLD)
    own, host = cores.usable_cores(), socket.gethostname()
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (len(pool.real_devices()), host, own), group())
    _job.fewest_devices = min(devices for devices, _, _ in everyone)
    if not any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")):
        sharers = sum(other[1:] == (host, own) for other in everyone)
        threads = cores.share_out(own, sharers, cores.container_quota())[0].threads
        torch.set_num_threads(min(threads, torch.get_num_threads()))


def _require_place(index: int, count: int, actual_index: int, actual_count: int) -> None:
    if (index, count) != (actual_index, actual_count):
        raise DeviceError(
            f"The options describe process {index} of {count}, but this is process {actual_index} "
            f"of {actual_count}. Let popdist set the options, or start {count} processes."
        )


def _place(index: int, count: int) -> launch.Launch:
    place = launch.current()
    if place.launcher is not None:
        _require_place(index, count, place.index, place.count)
        return place
    if not os.environ.get("MASTER_PORT"):
        raise DeviceError(
            f"The options describe {count} processes, but no launcher started this one. Use "
            f"`poprun --num-instances {count} ...`, or set MASTER_ADDR and MASTER_PORT in each."
        )
    return launch.Launch("the options", index, count, index, launch.guess_local_count(count))


def _launcher_has_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _meeting_point(place: launch.Launch) -> tuple[str, int]:
    # The default port differs between jobs, and lies below those that the kernel hands out.
    port = launch.number("MASTER_PORT", 20000 + zlib.crc32(place.job.encode()) % 10000, minimum=1)
    if port > 65535:
        raise DeviceError(f"MASTER_PORT must be at most 65535, not {port}. Correct it.")
    if place.single_host and not _launcher_has_store():
        return network.LOOPBACK, port
    host = os.environ.get("MASTER_ADDR") or place.first_host
    if not host:
        raise DeviceError(
            f"{place.launcher} started processes on several hosts, and does not tell where "
            "process 0 runs. Export MASTER_ADDR with that host's name (mpirun -x MASTER_ADDR=...)."
        )
    return host, port


def _own_address(first_host: str) -> str | None:
    """gloo would look this host's name up, which many systems answer with loopback."""
    outward = [each for each in network.interfaces().values() if not each.startswith("127.")]
    return network.address_towards(first_host) or (outward[0] if outward else None)


@functools.cache  # Others may reconnect while process 0 is between two groups.
def _open_store(place: launch.Launch, host: str, port: int, timeout: timedelta) -> dist.Store:
    if place.index != 0 or _launcher_has_store():
        return dist.TCPStore(host, port, is_master=False, timeout=timeout)
    return serve_store(network.LOOPBACK if place.single_host else "", port, timeout)


def serve_store(
    address: str, port: int = 0, timeout: timedelta = _CONNECT_TIMEOUT
) -> dist.TCPStore:
    """A store that listens on ``address`` only. PyTorch's own would listen on every interface."""
    listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
    return dist.TCPStore(
        address or network.LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _choose_backend(store: dist.Store, place: launch.Launch) -> str:
    """NCCL refuses processes that share a GPU, and all must make the same choice."""
    device = pool.real_devices()[0]
    identity = "none"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if dist.is_nccl_available():
            identity = str(torch.cuda.get_device_properties(device).uuid)
    store.set(f"gpu/{place.index}", identity)
    identities = {store.get(f"gpu/{index}") for index in range(place.count)}
    distinct = len(identities) == place.count and b"none" not in identities
    return "cpu:gloo,cuda:nccl" if distinct else "gloo"
