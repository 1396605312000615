"""Job: what to start, and where."""

import os
import uuid
from dataclasses import dataclass, field

from tremula.errors import TremulaError

LOCALHOST = "localhost"


class LaunchError(TremulaError):
    """The command line is invalid, or the job cannot be started."""


@dataclass(frozen=True)
class Job:
    """Plain data, since it travels to the agents as JSON."""

    command: list[str]
    instances: int = 1
    replicas: int = 1
    ipus_per_replica: int = 1
    hosts: list[str] = field(default_factory=lambda: [LOCALHOST])
    subnet: str | None = None
    """Interfaces or subnets on which several hosts talk."""
    environment: dict[str, str] = field(default_factory=dict)
    """What every host takes over from poprun's environment and options."""
    instance_environment: dict[str, dict[str, str]] = field(default_factory=dict)
    """Further variables for single instances, by their number as text."""
    folder: str = field(default_factory=os.getcwd)
    pin_cores: bool = True
    needs_ipus: bool = True
    compat: bool = False
    """Whether instances start as under ``tremula run``."""
    stop_timeout: int = 3
    id: str = field(default_factory=lambda: f"poprun-{uuid.uuid4().hex}")

    def instances_on(self, host: int) -> range:
        """Consecutive instances share a host, and the first hosts take any that are over."""
        each, over = divmod(self.instances, len(self.hosts))
        first = host * each + min(host, over)
        return range(first, first + each + (host < over))

    def host_of(self, instance: int) -> str:
        return next(name for at, name in enumerate(self.hosts) if instance in self.instances_on(at))

    def variables(self, host: int, instance: int, address: str, port: int) -> dict[str, str]:
        """An instance's place, in the spellings of PopDist, torchelastic and Open MPI."""
        local = self.instances_on(host)
        local_index = local.index(instance)
        replicas = self.replicas // self.instances
        values = {
            "POPDIST_NUM_TOTAL_REPLICAS": self.replicas,
            "POPDIST_NUM_LOCAL_REPLICAS": replicas,
            "POPDIST_NUM_IPUS_PER_REPLICA": self.ipus_per_replica,
            "POPDIST_REPLICA_INDEX_OFFSET": instance * replicas,
            "POPDIST_LOCAL_INSTANCE_INDEX": local_index,
            "POPDIST_UNIFORM_REPLICAS_PER_INSTANCE": 1,
            "RANK": instance,
            "WORLD_SIZE": self.instances,
            "LOCAL_RANK": local_index,
            "LOCAL_WORLD_SIZE": len(local),
            "GROUP_RANK": host,
            "GROUP_WORLD_SIZE": len(self.hosts),
            "MASTER_ADDR": address,
            "MASTER_PORT": port,
            "TORCHELASTIC_RUN_ID": self.id,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            # The SDK's poprun ran mpirun, so poptorch.Options and many programs read these.
            "OMPI_COMM_WORLD_RANK": instance,
            "OMPI_COMM_WORLD_SIZE": self.instances,
            "OMPI_COMM_WORLD_LOCAL_RANK": local_index,
            "OMPI_COMM_WORLD_LOCAL_SIZE": len(local),
        }
        return {name: str(value) for name, value in values.items()}
