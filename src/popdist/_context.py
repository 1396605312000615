"""The shape of the job: instances, replicas and IPUs."""

import contextlib
import functools
import os
from collections.abc import Iterator

from tremula.errors import DeviceError
from tremula.runtime import launch, pool

_TOTAL_REPLICAS = "POPDIST_NUM_TOTAL_REPLICAS"
_LOCAL_REPLICAS = "POPDIST_NUM_LOCAL_REPLICAS"
_IPUS_PER_REPLICA = "POPDIST_NUM_IPUS_PER_REPLICA"


@contextlib.contextmanager
def sdk_errors() -> Iterator[None]:
    """PopDist raises RuntimeError."""
    try:
        yield
    except DeviceError as error:
        raise RuntimeError(str(error)) from error.__cause__


@sdk_errors()
def place() -> launch.Launch:
    return launch.current()


def isPopdistEnvSet() -> bool:
    """Whether a launcher started this process."""
    return place().launcher is not None or _TOTAL_REPLICAS in os.environ


def getNumInstances() -> int:
    """The number of processes in the job."""
    return place().count


def getInstanceIndex() -> int:
    """This process's number in the job, from 0."""
    return place().index


def getLocalInstanceIndex() -> int:
    """This process's number among those on its host, from 0."""
    return place().local_index


@sdk_errors()
def getNumLocalReplicas() -> int:
    """The number of replicas in this instance."""
    instances = getNumInstances()
    total = launch.number(_TOTAL_REPLICAS, 0, minimum=1)
    local = launch.number(_LOCAL_REPLICAS, total // instances or 1, minimum=1)
    if total and total != local * instances:
        raise RuntimeError(
            f"{_TOTAL_REPLICAS} is {total}, but {instances} instances of {local} replicas make "
            f"{local * instances}. Every instance must have the same number of replicas."
        )
    return local


def getNumTotalReplicas() -> int:
    """The number of replicas in all instances together."""
    return getNumLocalReplicas() * getNumInstances()


def getReplicaIndexOffset() -> int:
    """The job-wide number of this instance's first replica."""
    return getNumLocalReplicas() * getInstanceIndex()


def isUniformReplicasPerInstance() -> bool:
    """Whether all instances have equally many replicas. No other job can be started."""
    return getNumTotalReplicas() % getNumInstances() == 0


@sdk_errors()
def getNumIpusPerReplica() -> int:
    """The value of poprun's ``--ipus-per-replica``."""
    return launch.number(_IPUS_PER_REPLICA, 1, minimum=1)


def checkNumIpusPerReplica(expected: int) -> bool:
    """False if the launcher was given another number of IPUs per replica."""
    return _IPUS_PER_REPLICA not in os.environ or getNumIpusPerReplica() == expected


def require_ipus_per_replica(expected: int | None) -> None:
    if expected and not checkNumIpusPerReplica(expected):
        raise RuntimeError(
            f"The program needs {expected} IPUs per replica, but the job was started with "
            f"{getNumIpusPerReplica()}. Pass --ipus-per-replica={expected} to poprun."
        )


@sdk_errors()
def getDeviceId(ipusPerReplica: int = 0) -> int:
    """The id of a device that fits this instance's replicas, and that no other instance gets."""
    require_ipus_per_replica(ipusPerReplica)
    ipus = getNumLocalReplicas() * (ipusPerReplica or getNumIpusPerReplica())
    return _choose_device(ipus, place(), pool.size())


@functools.cache  # The answer must not change once the instance has attached to the device.
def _choose_device(ipus: int, where: launch.Launch, pool_size: int) -> int:
    ours = pool.groups(ipus)[where.local_index :: where.local_count or where.count]
    if not ours:
        raise RuntimeError(
            f"The pool of {pool_size} IPUs has no device of {ipus} for instance {where.index}. "
            "Enlarge it with TREMULA_IPUS."
        )
    return next((group for group in ours if not pool.holders(group.id)), ours[0]).id
