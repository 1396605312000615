"""One program, which checks the collectives itself, under each launcher."""

import contextlib
import json
import shutil
import sys

import pytest

from tests.test_distributed.support import POPRUN, PROGRAMS, Run, free_port, needs_linux, run

pytestmark = needs_linux
PROGRAM = PROGRAMS / "collectives.py"
LOOPBACK = "0100007F"
FOUR_REPLICAS = {"POPDIST_NUM_TOTAL_REPLICAS": "4"}


def check(folder, instances=2, replicas=4):
    facts = [json.loads((folder / f"{index}.json").read_text()) for index in range(instances)]
    for index, each in enumerate(facts):
        assert each["launched"] and each["instances"] == instances
        assert each["local"] == [index, instances]
        assert each["replicas"] == [index * replicas // instances, replicas]
        assert set(each["listening"]) == {LOOPBACK}
    assert len({ipu for each in facts for ipu in each["ipus"]}) == replicas
    return facts


def test_poprun(tmp_path):
    program = (sys.executable, PROGRAM, tmp_path, "--with-optimizer")
    job = run(*POPRUN, "--num-instances=3", "--num-replicas=6", *program)
    assert (job.status, job.err) == (0, "")
    facts = check(tmp_path, instances=3, replicas=6)
    assert facts[0]["parent_listening"] == [LOOPBACK]  # The agent's store.


def test_torchrun(tmp_path):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    meeting = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    job = run(*torchrun, *meeting, PROGRAM, tmp_path, env=FOUR_REPLICAS)
    assert job.status == 0, job.err
    check(tmp_path)


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Debian's openmpi-bin")
def test_mpirun(tmp_path):
    mpirun = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
    options = ("--mca", "oob_tcp_if_include", "lo", "-np", "2")
    job = run(*mpirun, *options, sys.executable, PROGRAM, tmp_path, env=FOUR_REPLICAS)
    assert job.status == 0, job.err
    check(tmp_path)


def test_the_variables_of_srun(tmp_path):
    step = FOUR_REPLICAS | {
        "SLURM_JOB_ID": "71",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "2",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NODEID": "0",
        "MASTER_PORT": str(free_port()),
    }
    with contextlib.ExitStack() as stack:
        places = [step | {"SLURM_PROCID": index, "SLURM_LOCALID": index} for index in "01"]
        tasks = [Run(sys.executable, PROGRAM, tmp_path, env=place) for place in places]
        for task in [stack.enter_context(task) for task in tasks]:
            assert task.finish().status == 0, task.err
    assert len(check(tmp_path)[0]["listening"]) >= 2  # The store, and gloo.


def test_no_launcher(tmp_path):
    job = run(sys.executable, PROGRAM, tmp_path)
    assert job.status == 0, job.err
    facts = json.loads((tmp_path / "0.json").read_text())
    assert (facts["launched"], facts["replicas"], facts["listening"]) == (False, [0, 1], [])
