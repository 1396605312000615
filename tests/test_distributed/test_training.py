"""PopTorch under poprun, on one host and on two. The program holds the comparison."""

import contextlib
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

from tests.test_distributed.support import POPRUN, PROGRAMS, Run, needs_linux, run

pytestmark = needs_linux
TRAIN = (sys.executable, PROGRAMS / "train.py")
ADDRESSES = ("10.77.0.1", "10.77.0.2")


def test_two_instances_of_two_replicas_get_the_weights_of_a_plain_loop():
    job = run(*POPRUN, "--num-instances=2", "--num-replicas=4", *TRAIN)
    assert job.status == 0, job.err
    assert sorted(job.out.splitlines()) == [
        f"[1,{index}]<stdout>:matched on lo as {index} of 2" for index in range(2)
    ]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_instances_on_gpus_get_the_weights_of_a_plain_loop():
    job = run(*POPRUN, "--num-instances=2", *TRAIN, env={"TREMULA_DEVICE": "cuda"})
    assert job.status == 0, job.err
    assert job.out.count("matched") == 2


@pytest.fixture
def two_hosts(tmp_path):
    """poprun on the first of two network namespaces, which share one link and have no other."""
    if missing := [name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)]:
        pytest.skip(f"network namespaces need {', '.join(missing)} (iproute2, util-linux)")
    with contextlib.ExitStack() as stack:
        # A namespace lasts as long as its process, so even a killed test leaves none behind.
        keeper = ("unshare", "--net", "sh", "-c", "echo made; exec cat")
        keepers = [stack.enter_context(Run(*keeper)) for _ in ADDRESSES]
        for each in keepers:
            if not each.process.stdout.readline():
                pytest.skip(f"cannot make a network namespace: {each.finish().err.strip()}")
        pids = [each.process.pid for each in keepers]
        enter = [("nsenter", "--net", f"--target={pid}") for pid in pids]
        steps = [(0, f"link add wire0 type veth peer name wire1 netns {pids[1]}")]
        for host, address in enumerate(ADDRESSES):
            steps.append((host, f"address add {address}/24 dev wire{host}"))
            steps += [(host, f"link set {link} up") for link in ("lo", f"wire{host}")]
        for host, step in steps:
            done = subprocess.run([*enter[host], "ip", *step.split()], capture_output=True)
            if done.returncode:
                pytest.skip(f"cannot link two network namespaces: {done.stderr.decode().strip()}")
        shell = tmp_path / "remote-shell"
        shell.write_text(f'exec {shlex.join(enter[1])} env -i PATH="$PATH" sh -c "$2"\n')
        hosts = f"--host={','.join(ADDRESSES)}"
        yield (*enter[0], *POPRUN, hosts, f"--remote-shell=sh {shlex.quote(str(shell))}")


def test_two_hosts_train_together(two_hosts):
    job = run(*two_hosts, *TRAIN)
    assert job.status == 0, job.err
    assert sorted(job.out.splitlines()) == [
        f"[1,{index}]<stdout>:matched on wire{index} as 0 of 1" for index in range(2)
    ]


def test_a_failure_on_one_host_stops_the_other(two_hosts, tmp_path):
    script = """
    (setsid sleep 999 &)
    if [ $RANK = 0 ]; then touch up; sleep 999; fi
    while [ ! -e up ]; do sleep 0.05; done; echo broken >&2; exit 5
    """
    job = run(*two_hosts, "--host-subnet=10.77.0.0/24", "sh", "-c", script, cwd=tmp_path)
    assert job.status == 5
    assert job.err.endswith(f"on {ADDRESSES[1]} exited with status 5.\n[1,1]<stderr>:broken\n")


def test_groups_of_replicas_over_four_processes():
    job = run(*POPRUN, "--num-instances=4", sys.executable, PROGRAMS / "mesh.py")
    assert (job.status, job.out) == (0, "[1,0]<stdout>:all checks passed\n"), job.err


def test_an_instance_that_stays_to_answer_reads_is_still_blamed_for_its_exit():
    script = """if True:
        import sys, popdist
        from tremula.runtime import meeting
        popdist.init()
        spread_state = meeting.GatherOnRequest(print)
        sys.exit(3) if popdist.getInstanceIndex() else popdist.synchronize()
    """
    job = run(*POPRUN, "--num-instances=2", sys.executable, "-c", script)
    assert job.status == 3, job.err
