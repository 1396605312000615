"""Checks every host collective against values worked out by hand. Any launcher can start it."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import popdist
import popdist.horovod as hvd
from tremula.runtime import cores, pool

folder = Path(sys.argv[1])
hvd.init()
rank, size = hvd.rank(), hvd.size()
ranks = torch.arange(size)
total = sum(range(size))


def assert_same(actual, expected):
    """torch.testing takes seconds to load."""
    assert actual.dtype == expected.dtype and torch.equal(actual, expected), (actual, expected)


def reductions():
    for dtype in (torch.float32, torch.float64, torch.half, torch.bfloat16, torch.int16):
        value = torch.tensor([[rank, 1], [2, -rank]], dtype=dtype).T
        expected = torch.tensor([[total, 2 * size], [size, -total]], dtype=dtype)
        assert_same(hvd.allreduce(value, op=hvd.Sum), expected)
        assert value[0, 0] == rank
    value = torch.tensor(rank + 1.0)
    assert hvd.allreduce(value) == (size + 1) / 2
    assert hvd.allreduce(value, average=False) == total + size
    assert hvd.allreduce(value, op=hvd.Min) == 1
    assert hvd.allreduce(value, op=hvd.Max) == size
    assert hvd.allreduce(value, op=hvd.Product) == (ranks + 1).prod()
    assert hvd.allreduce(value, op=hvd.Max, prescale_factor=2, postscale_factor=3) == 6 * size
    assert hvd.allreduce(torch.tensor(60000.0).half()) == 60000
    assert hvd.allreduce(torch.tensor(1.0001), compression=hvd.Compression.fp16) == 1
    assert hvd.allreduce_(value, op=hvd.Max) is value and value == size
    big = 2**53 + 1
    mixed = [torch.tensor(big), torch.full((2,), rank / 2), torch.empty(0), torch.tensor([rank])]
    expected = [torch.tensor(big * size), torch.full((2,), total / 2), mixed[2], ranks.sum()[None]]
    for pair in zip(hvd.grouped_allreduce(mixed, op=hvd.Sum), expected, strict=True):
        assert_same(*pair)


def gathers():
    ragged = hvd.allgather(torch.full((rank, 2), rank, dtype=torch.bfloat16))
    assert_same(ragged, ranks.repeat_interleave(ranks)[:, None].repeat(1, 2).bfloat16())
    assert_same(hvd.allgather(torch.tensor(rank)), ranks)
    assert hvd.allgather_object({"x": "y" * rank}) == [{"x": "y" * each} for each in range(size)]


def broadcasts():
    value = torch.tensor([rank])
    assert hvd.broadcast(value, root_rank=size - 1) == size - 1 and value == rank
    assert hvd.broadcast_object("z" * rank, root_rank=size - 1) == "z" * (size - 1)


def training_state():
    def trained(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
        model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + seed, momentum=0.9)
        model(torch.randn(4, 2, 3, 3)).pow(3).sum().backward()
        optimizer.step()
        return model, optimizer

    (model, optimizer), (first_model, first_optimizer) = trained(rank), trained(0)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    torch.testing.assert_close(model.state_dict(), first_model.state_dict())
    torch.testing.assert_close(
        optimizer.state_dict()["state"], first_optimizer.state_dict()["state"]
    )
    assert optimizer.param_groups[0]["lr"] == 0.1


def gradients():
    def gradient(function):
        x = torch.ones(2, requires_grad=True)
        (function(x) * (rank + 1)).sum().backward()
        return x.grad[0]

    mean = (size + 1) / 2
    assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum)) == mean * size
    assert gradient(hvd.allreduce) == mean
    assert gradient(hvd.allgather) == mean
    assert gradient(lambda x: hvd.broadcast(x, 0)) == (mean if rank == 0 else 0)


def popdist_calls():
    assert popdist.collectives.allReduceSum(rank) == total
    assert popdist.collectives.allGather(rank / 2) == [each / 2 for each in range(size)]
    received = popdist.collectives.broadcast(np.arange(3)[::-1] + rank, root=size - 1)
    np.testing.assert_array_equal(received, np.array([2, 1, 0]) + size - 1)
    written = popdist.execute_on_instances({0}, (folder / "note").write_text, data="four")
    assert written == (4 if rank == 0 else None)
    assert (folder / "note").read_text() == "four"


def functions_on_some_instances():
    def on_first(function, *arguments):
        return popdist.execute_on_instances({0}, function, *arguments)

    for call in (lambda: popdist.collectives.allReduceSum(1), popdist.synchronize):
        with pytest.raises(RuntimeError, match="instance 0" if rank else "only some run"):
            on_first(call)
    assert popdist.execute_on_instances(range(size), popdist.collectives.allReduceSum, 1) == size
    # The waiting instances leave the default group to the program.
    ones = torch.ones(3)
    early = on_first(lambda: torch.distributed.all_reduce(ones, async_op=True))
    (early or torch.distributed.all_reduce(ones, async_op=True)).wait()
    assert ones.tolist() == [size] * 3


def group_without_cpu_tensors():
    """As NCCL's is. Starting anew also divides four cores, as if no launcher had set threads."""
    hvd.shutdown()
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("cuda:gloo", store, rank=rank, world_size=size)
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.pop("MKL_NUM_THREADS", None)
    cores.usable_cores, cores.container_quota = lambda: [[0], [1], [2], [3]], lambda: None
    torch.set_num_threads(4)
    popdist_calls()
    broadcasts()
    assert torch.get_num_threads() == 4 // size


def disagreements():
    for call in (
        lambda: hvd.allreduce(torch.zeros(rank + 1)),
        lambda: hvd.allreduce(torch.zeros(1, dtype=torch.int32 if rank else torch.float32)),
        lambda: hvd.grouped_allreduce([torch.zeros(1)] * (rank + 1)),
        lambda: hvd.allgather(torch.zeros(1, rank + 1)),
        lambda: hvd.broadcast(torch.zeros(1), root_rank=rank),
        lambda: hvd.broadcast_parameters({f"weight{rank}": torch.zeros(1)}, root_rank=0),
    ):
        with pytest.raises(RuntimeError, match="Mismatched collective"):
            call()


def listening_addresses(pid):
    """In the kernel's notation, where 127.0.0.1 is 0100007F."""
    links = [each for each in Path(f"/proc/{pid}/fd").iterdir() if each.is_symlink()]
    sockets = {os.readlink(each) for each in links}
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [
        row[1].partition(":")[0]
        for row in rows
        if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    ]


for check in (reductions, gathers, broadcasts, gradients, popdist_calls):
    check()
if "--with-optimizer" in sys.argv:  # torch.optim takes seconds to load.
    training_state()
hvd.shutdown()
assert not hvd.is_initialized() and not torch.distributed.is_initialized()
hvd.init()
if size > 1:
    disagreements()
    functions_on_some_instances()
lease = pool.acquire(popdist.getNumLocalReplicas(), device_id=popdist.getDeviceId())
facts = {
    "launched": popdist.isPopdistEnvSet(),
    "instances": popdist.getNumInstances(),
    "local": [hvd.local_rank(), hvd.local_size()],
    "replicas": [popdist.getReplicaIndexOffset(), popdist.getNumTotalReplicas()],
    "ipus": lease.ipus,
    "listening": listening_addresses(os.getpid()),
    "parent_listening": listening_addresses(os.getppid()),
}
(folder / f"{rank}.json").write_text(json.dumps(facts))
popdist.synchronize()
if size > 1:
    group_without_cpu_tensors()
