"""Where a collective's tensors go, with fake CUDA tensors and a stand-in for the network."""

import pytest
import torch
import torch.distributed as dist
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

from tremula._torch import collectives
from tremula.ops import primitives
from tremula.ops.exchange import keep_order
from tremula.plan import Grouping
from tremula.runtime import exchange, process_group


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")
@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "reduce_scatter"])
@pytest.mark.parametrize(
    ("config", "expected"),
    [("cpu:gloo,cuda:gloo", ("gloo", "cpu")), ("cpu:gloo,cuda:nccl", ("nccl", "cuda"))],
)
def test_gloo_is_never_given_a_cuda_tensor(monkeypatch, name, config, expected):
    sent = set()

    def send(*tensors, group):
        sent.update((group, x.device.type) for x in tensors)

    monkeypatch.setattr(dist if name == "all_reduce" else collectives, name, send)
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_backend_config", lambda: config)
    monkeypatch.setattr(process_group, "group", lambda _, backend="gloo": backend)
    with FakeTensorMode():
        (result,) = getattr(exchange, f"_{name}")([torch.empty(4, device="cuda")], Grouping(2))
    assert sent == {expected}
    assert result.is_cuda


def test_a_compiler_cannot_swap_independent_collectives():
    graph = fx.Graph()
    first, second = (
        graph.call_function(primitives.all_reduce.default, (x, 2, 1, None))
        for x in [graph.placeholder("a"), graph.placeholder("b")]
    )
    keep_order(graph)
    assert first in second.all_input_nodes
