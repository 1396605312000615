"""PopART options and devices that take their replicas and processes from the launcher."""

import popart
from popdist import _context

__all__ = ["configureSessionOptions", "getDevice"]


def configureSessionOptions(opts: "popart.SessionOptions") -> None:
    """Make this instance's replicas train with those of all other instances."""
    opts.replicatedGraphCount = _context.getNumLocalReplicas()
    opts.enableReplicatedGraphs = opts.replicatedGraphCount > 1
    opts.enableDistributedReplicatedGraphs = _context.getNumInstances() > 1
    opts.globalReplicationFactor = _context.getNumTotalReplicas()
    opts.globalReplicaOffset = _context.getReplicaIndexOffset()


def getDevice(
    ipusPerReplica: int = 0,
    connectionType: popart.DeviceConnectionType = popart.DeviceConnectionType.Always,
) -> "popart.DeviceInfo":
    """This instance's device. ``ipusPerReplica``, if given, must match poprun's."""
    return popart.DeviceManager().acquireDeviceById(
        _context.getDeviceId(ipusPerReplica), connectionType=connectionType
    )
