import copy
import gc
import os
import random
import sys
import threading

import pytest
import torch

from tests.test_distributed.support import Run
from tremula.errors import DeviceError
from tremula.runtime import pool

HOLDER = """
import os, sys
from tremula.runtime import pool
lease = pool.acquire(2, device_id=64)
def in_child(action):
    reader, writer = os.pipe()
    if os.fork() == 0:
        action()
        os.write(writer, b".")
        sys.stdin.read()
        os._exit(0)
    os.read(reader, 1)
in_child(lambda: None)
in_child(lease.release)
in_child(lambda: print(pool.holders() == dict.fromkeys([0, 1], os.getppid()), flush=True))
sys.stdin.read()
"""


def test_ids_run_through_singles_and_then_ever_larger_groups(monkeypatch):
    assert pool.size() == 64 and pool.group(126).ipus == tuple(range(64))
    monkeypatch.setenv("TREMULA_IPUS", "6")
    expected = [(0,), (1,), (2,), (3,), (4,), (5,), (0, 1), (2, 3), (4, 5), (0, 1, 2, 3)]
    assert [(each.id, each.ipus) for each in pool.groups()] == list(enumerate(expected))
    assert [each.id for each in pool.groups(2)] == [6, 7, 8]
    assert pool.acquire(3).id == 9


@pytest.mark.parametrize("seed", range(3))
def test_leases_match_a_model_of_the_pool(monkeypatch, seed):
    monkeypatch.setenv("TREMULA_IPUS", "16")
    draw, leases = random.Random(seed), []
    for _ in range(150):
        if leases and draw.random() < 0.4:
            leases.pop(draw.randrange(len(leases))).release()
        taken = {ipu for lease in leases for ipu in lease.ipus}
        assert set(pool.holders()) == taken
        count = draw.randint(1, 6)
        width = next(width for width in (1, 2, 4, 8) if width >= count)
        runs = [tuple(range(first, first + width)) for first in range(0, 16, width)]
        if free := [each for each in runs if taken.isdisjoint(each)]:
            leases.append(pool.acquire(count))
            assert leases[-1].ipus == free[0]
        else:
            with pytest.raises(pool.BusyError, match="held by this process"):
                pool.acquire(count)


def test_a_lease_ends_once():
    first = pool.acquire(1)
    first.release()
    second = pool.acquire(1)
    first.release()
    assert (first.held, second.held, list(pool.holders())) == (False, True, [0])
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(second)
    del second
    gc.collect()
    assert not pool.holders()


def test_waiting_ends_with_a_release_or_the_time_out():
    with pool.acquire(64) as everything:
        with pytest.raises(pool.BusyError, match="Failed to acquire device with id '5'"):
            pool.acquire(1, device_id=5, timeout=0.1)
        threading.Timer(0.1, everything.release).start()
        assert pool.acquire(1, device_id=5, timeout=60).id == 5


def test_another_process_holds_ipus_until_it_dies_whatever_its_forks_do():
    with Run(sys.executable, "-c", HOLDER) as holder:
        assert holder.process.stdout.readline() == b"True\n"
        assert pool.holders() == dict.fromkeys([0, 1], holder.process.pid)
        with pytest.raises(pool.BusyError, match=f"held by process {holder.process.pid}"):
            pool.acquire(1, device_id=1)
        assert pool.acquire(4).ipus == (4, 5, 6, 7)
        holder.process.kill()
        holder.process.wait()
        assert pool.acquire(2).ipus == (0, 1)  # The forks are still alive.


def test_two_names_for_one_folder_are_one_pool(monkeypatch, tmp_path):
    with pool.acquire(1):
        (tmp_path / "alias").symlink_to(tmp_path / "pool")
        monkeypatch.setenv("TREMULA_POOL_DIR", str(tmp_path / "alias"))
        assert pool.acquire(1).id == 1


@pytest.mark.parametrize(
    ("count", "device_id", "message"),
    [
        (65, None, "Set TREMULA_IPUS to 128"),
        (0, None, "at least one IPU"),
        (1, 127, "No such device set id: '127'"),
        (1, -1, "No such device set id: '-1'"),
        (3, 64, "it has 2 IPUs, and 3 are needed"),
    ],
)
def test_impossible_requests_do_not_wait(count, device_id, message):
    with pytest.raises(DeviceError, match=message) as caught:
        pool.acquire(count, device_id=device_id, timeout=float("inf"))
    assert not isinstance(caught.value, pool.BusyError)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TREMULA_IPUS", "0"),
        ("TREMULA_IPUS", "many"),
        ("TREMULA_POOL_DIR", os.devnull),
        ("TREMULA_DEVICE", "ipu"),
        ("TREMULA_DEVICE", "cuda:999"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(DeviceError, match=name):
        assert pool.acquire(1).devices


def test_the_default_folder_is_private(monkeypatch, tmp_path):
    monkeypatch.delenv("TREMULA_POOL_DIR")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    pool.acquire(1)
    (folder,) = tmp_path.iterdir()
    assert [each.stat().st_mode & 0o77 for each in (folder, *folder.iterdir())] == [0, 0]
    folder.chmod(0o777)
    with pytest.raises(DeviceError, match="only you can write"):
        pool.acquire(1)


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("TREMULA_DEVICE", "auto")


@pytest.mark.usefixtures("four_gpus")
@pytest.mark.parametrize(
    ("choice", "expected"),
    [("auto", [0, 1, 2, 3]), ("cuda:3,1,0", [1, 0, 3, 1]), ("cpu", [None] * 4)],
)
def test_ipus_go_round_the_gpus(monkeypatch, choice, expected):
    monkeypatch.setenv("TREMULA_DEVICE", choice)
    assert [each.index for each in pool.acquire(4, device_id=97).devices] == expected


@pytest.mark.usefixtures("four_gpus")
@pytest.mark.parametrize("expected", [[[0, 1], [2, 3]], [[n % 4] * 2 for n in range(6)]])
def test_instances_get_their_own_gpus_whichever_ipus_they_hold(monkeypatch, expected):
    monkeypatch.setenv("WORLD_SIZE", str(len(expected)))
    for rank, gpus in enumerate(expected):
        monkeypatch.setenv("RANK", str(rank))
        assert [each.index for each in pool.acquire(2, device_id=67).devices] == gpus


@pytest.mark.usefixtures("four_gpus")
def test_shares_are_equal_and_an_idle_gpu_is_reported(monkeypatch):
    def share(rank):
        monkeypatch.setenv("RANK", str(rank))
        return [each.index for each in pool.real_devices()]

    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.warns(UserWarning, match="leaves 1 idle"):
        assert list(map(share, range(3))) == [[0], [1], [2]]


@pytest.mark.usefixtures("four_gpus")
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_GPUS_PER_TASK=4", [0, 1, 2, 3]),
        ("SLURM_GPUS_PER_TASK=a100:4", [0, 1, 2, 3]),
        ("SLURM_TRES_PER_TASK=cpu=8,gres/gpu=4", [0, 1, 2, 3]),
        ("SLURM_TRES_PER_TASK=gres:gpu:a100:4", [0, 1, 2, 3]),
        ("SLURM_TRES_PER_TASK=cpu=8", [2, 3]),
        ("SLURM_GPUS_PER_TASK=2", [2, 3]),  # With --gpu-bind=none, a task sees the other's too.
        ("SLURM_GPUS_PER_TASK=4 RANK=1 WORLD_SIZE=2", [2, 3]),  # The task is torchrun.
    ],
)
def test_gpus_that_slurm_has_bound_are_not_divided_again(monkeypatch, variables, expected):
    step = "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2"
    for assignment in f"{step} {variables}".split():
        monkeypatch.setenv(*assignment.split("=", 1))
    assert [each.index for each in pool.real_devices()] == expected
