"""The names of the SDK's ``popdist`` package, and of the Horovod calls that go with it."""

from tremula.sdk.entry import Effect, Entry

_SEMANTIC = {
    "checkNumIpusPerReplica": "True if the launcher names no number of IPUs.",
    "execute_on_instances": "",
    "finalizeBackend": "",
    "getDeviceId": "The device is not reserved until the instance attaches to it.",
    "getInstanceIndex": "",
    "getLocalInstanceIndex": "",
    "getNumInstances": "",
    "getNumIpusPerReplica": "",
    "getNumLocalReplicas": "",
    "getNumTotalReplicas": "",
    "getReplicaIndexOffset": "",
    "init": "Starts torch.distributed, not MPI.",
    "initializeBackend": "",
    "isBackendInitialized": "",
    "isBackendRegistered": "",
    "isPopdistEnvSet": "Also true under torchrun, mpirun and srun.",
    "isUniformReplicasPerInstance": "",
    "registerDefaultBackend": "",
    "synchronize": "",
    "collectives.allGather": "Takes and returns a tensor, an array or a number.",
    "collectives.allReduceSum": "Takes and returns a tensor, an array or a number.",
    "collectives.broadcast": "Takes and returns a tensor, an array or a number.",
    "horovod": "Stands in for horovod.torch. It has no asynchronous calls or process sets.",
    "poptorch.Options": "Attaches to any free device of the right size.",
}

ENTRIES: tuple[Entry, ...] = (
    *(Entry(f"popdist.{name}", Effect.SEMANTIC, note) for name, note in _SEMANTIC.items()),
    Entry("popdist.registerBackend", Effect.IMPOSSIBLE, "Call popdist.init()."),
)
