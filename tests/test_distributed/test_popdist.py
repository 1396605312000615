import copy
import importlib
import pickle
import socket
import sys

import pytest
import torch

import popdist
import popdist.horovod as hvd
from tests.test_distributed.support import run
from tremula.errors import DeviceError
from tremula.runtime import launch, pool, process_group
from tremula.sdk import popdist_names

SLURM = (
    "SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=2 "
    "SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=rack[2-3]n[07,09],other"
)
OPEN_MPI = (
    "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1"
)
SECOND_OF_TWO = "RANK=1 WORLD_SIZE=2 POPDIST_NUM_TOTAL_REPLICAS=6 POPDIST_NUM_IPUS_PER_REPLICA=2"


@pytest.fixture
def export(monkeypatch):
    # Joining a group sets these.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")

    def export(assignments):
        for assignment in assignments.split():
            monkeypatch.setenv(*assignment.split("="))

    return export


def test_importing_popdist_and_poprun_does_not_import_torch():
    code = "import sys, popdist, tremula.poprun.main; popdist.init(); print('torch' in sys.modules)"
    assert run(sys.executable, "-c", code).out == "False\n"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (False, 0, 1, 0, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (False, 0, 1, 0, 1)),  # A batch script.
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", (False, 0, 1, 0, 1)),  # srun --pty bash
        (SLURM, (True, 5, 7, 1, 2)),
        (f"{SLURM} {OPEN_MPI}", (True, 3, 4, 1, 2)),
        (f"{SLURM} PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1", (True, 2, 3, 0, 1)),
        (f"{OPEN_MPI} RANK=9 WORLD_SIZE=12 LOCAL_RANK=0 LOCAL_WORLD_SIZE=3", (True, 9, 12, 0, 3)),
    ],
)
def test_the_innermost_launcher_gives_the_place(export, variables, expected):
    export(variables)
    place = (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size())
    assert (popdist.isPopdistEnvSet(), *place) == expected


def test_slurm_names_the_first_host(export):
    export(SLURM)
    assert launch.current().first_host == "rack2n07"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=2 WORLD_SIZE=2", "contradicts itself"),
        ("RANK=x WORLD_SIZE=2", "RANK must be a whole number"),
        ("RANK=0 WORLD_SIZE=2 POPDIST_NUM_TOTAL_REPLICAS=3", "same number of replicas"),
        ("POPDIST_NUM_TOTAL_REPLICAS=0", "at least 1"),
    ],
)
def test_a_bad_environment_is_explained(export, variables, message):
    export(variables)
    with pytest.raises(RuntimeError, match=message):
        popdist.getNumTotalReplicas()


@pytest.mark.parametrize(
    ("variables", "index", "count", "message"),
    [
        ("", 0, 2, "poprun --num-instances 2"),
        (SECOND_OF_TWO, 0, 2, "but this is process 1 of 2"),
        (OPEN_MPI, 3, 4, "Export MASTER_ADDR"),
        (f"{SECOND_OF_TWO} MASTER_PORT=70000", 1, 2, "at most 65535"),
    ],
)
def test_a_group_that_cannot_form_fails_at_once(export, variables, index, count, message):
    export(variables)
    with pytest.raises(DeviceError, match=message):
        process_group.ensure(index, count)


def test_a_port_that_is_taken_is_named(export):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        export(f"RANK=0 WORLD_SIZE=2 MASTER_PORT={listener.getsockname()[1]}")
        with pytest.raises(RuntimeError, match=r"in use.*MASTER_PORT"):
            popdist.init()


def test_the_device_id_avoids_other_jobs_and_then_stays(export):
    export(SECOND_OF_TWO)
    with pool.acquire(1, device_id=8):
        chosen = popdist.getDeviceId()
        assert pool.group(chosen).ipus == tuple(range(24, 32))  # Instance 0 has every other one.
    with pool.acquire(6, device_id=chosen):
        assert popdist.getDeviceId(2) == chosen


def test_options_describe_the_instance(export):
    export(SECOND_OF_TWO)
    options = popdist.poptorch.Options(ipus_per_replica=2).deviceIterations(5)
    for each in (
        options,
        options.clone(),
        copy.deepcopy(options),
        pickle.loads(pickle.dumps(options)),
    ):
        assert (each.replication_factor, each.device_iterations) == (3, 5)
        assert (each.Distributed.processId, each.Distributed.numProcesses) == (1, 2)
        assert each._Popart.options["enableDistributedReplicatedGraphs"]
        assert each._Popart.options["globalReplicationFactor"] == 6
        assert each._Popart.options["globalReplicaOffset"] == 3
        for call in (each.useIpuId, each.replicationFactor, each.Distributed.configureProcessId):
            with pytest.raises(
                RuntimeError, match=rf"Cannot call `.*{call.__name__}` with popdist"
            ):
                call(1)
    with pytest.raises(RuntimeError, match="--ipus-per-replica=4"):
        popdist.poptorch.Options(ipus_per_replica=4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hvd.allreduce(1.0), TypeError, "Expected a tensor"),
        (lambda: hvd.allreduce(torch.ones(1), True, op=hvd.Sum), ValueError, "only one"),
        (lambda: hvd.broadcast(torch.ones(1), 1), ValueError, "root must be"),
        (lambda: popdist.execute_on_instances({1}, print), ValueError, r"not \{1\}"),
        (lambda: popdist.registerBackend("libmine.so"), RuntimeError, r"popdist\.init\(\)"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_table_of_names_matches_the_package():
    names = {entry.name for entry in popdist_names.ENTRIES}
    assert names >= {f"popdist.{name}" for name in popdist.__all__}
    for name in names:
        module, _, attribute = name.rpartition(".")
        assert hasattr(importlib.import_module(module), attribute)
