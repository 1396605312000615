"""PopDist: an instance's place in a job that poprun, torchrun, mpirun or srun started.

Without a launcher, a program is the only instance of a job with one replica.
Importing this package does not import PyTorch.
"""

import importlib
from types import ModuleType

from popdist._backend import (
    execute_on_instances,
    finalizeBackend,
    init,
    initializeBackend,
    isBackendInitialized,
    isBackendRegistered,
    registerBackend,
    registerDefaultBackend,
    synchronize,
)
from popdist._context import (
    checkNumIpusPerReplica,
    getDeviceId,
    getInstanceIndex,
    getLocalInstanceIndex,
    getNumInstances,
    getNumIpusPerReplica,
    getNumLocalReplicas,
    getNumTotalReplicas,
    getReplicaIndexOffset,
    isPopdistEnvSet,
    isUniformReplicasPerInstance,
)

__all__ = [
    "checkNumIpusPerReplica",
    "execute_on_instances",
    "finalizeBackend",
    "getDeviceId",
    "getInstanceIndex",
    "getLocalInstanceIndex",
    "getNumInstances",
    "getNumIpusPerReplica",
    "getNumLocalReplicas",
    "getNumTotalReplicas",
    "getReplicaIndexOffset",
    "init",
    "initializeBackend",
    "isBackendInitialized",
    "isBackendRegistered",
    "isPopdistEnvSet",
    "isUniformReplicasPerInstance",
    "registerBackend",
    "registerDefaultBackend",
    "synchronize",
]


def __getattr__(name: str) -> ModuleType:
    """The submodules that need PyTorch load on first use."""
    if name in ("collectives", "horovod", "poptorch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
