"""PopTorch options that take their replicas and processes from the launcher."""

from typing import Any, NoReturn

import poptorch
from popdist import _context
from poptorch.options import _DistributedOptions

__all__ = ["Options"]


def _refuse(method: str) -> NoReturn:
    raise RuntimeError(
        f"Cannot call `{method}` with popdist.poptorch.Options: the launcher decides this. "
        "Remove the call, or use poptorch.Options."
    )


class _LaunchedProcesses(_DistributedOptions):
    def disable(self) -> NoReturn:
        _refuse("Distributed.disable")

    def setEnvVarNames(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("Distributed.setEnvVarNames")

    def configureProcessId(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("Distributed.configureProcessId")


class Options(poptorch.Options):
    """``poptorch.Options`` for one instance, whose replicas train with all other instances'.

    ``ipus_per_replica``, if given, must match poprun's ``--ipus-per-replica``.
    """

    def __init__(self, ipus_per_replica: int | None = None) -> None:
        _context.require_ipus_per_replica(ipus_per_replica)
        super().__init__()
        instances = _context.getNumInstances()
        super().replicationFactor(_context.getNumLocalReplicas())
        self.Distributed.configureProcessId(_context.getInstanceIndex(), instances)
        object.__setattr__(self.Distributed, "__class__", _LaunchedProcesses)
        if instances > 1:
            self._Popart.set("enableDistributedReplicatedGraphs", True)
            self._Popart.set("globalReplicationFactor", _context.getNumTotalReplicas())
            self._Popart.set("globalReplicaOffset", _context.getReplicaIndexOffset())

    def replicationFactor(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("replicationFactor")

    def useIpuId(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("useIpuId")
