import os

import pytest

_LAUNCHER_PREFIXES = ("POPDIST_", "OMPI_", "SLURM_", "PMI", "MPI_", "TORCHELASTIC_", "MASTER_")
_OTHERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TREMULA_IPUS")
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TREMULA_REMOTE_SHELL")


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    """A pool of the test's own, on the CPU, and no trace of a launcher."""
    for name in list(os.environ):
        if name.startswith(_LAUNCHER_PREFIXES) or name in _OTHERS + _INTERFACES:
            monkeypatch.delenv(name)
    monkeypatch.setenv("TREMULA_POOL_DIR", str(tmp_path / "pool"))
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setenv("TREMULA_BACKEND", "direct")
    monkeypatch.setenv("TREMULA_DISTRIBUTED_TIMEOUT", "120")
