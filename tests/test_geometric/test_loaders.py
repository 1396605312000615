"""Padded batches hold the graphs that PyG's own batches do, and train to the same weights."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_geometric import nn as layers
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import FakeHeteroDataset

import poptorch
from poptorch_geometric import (
    FixedSizeDataLoader,
    FixedSizeOptions,
    FixedSizeStrategy,
    OverSizeStrategy,
)
from poptorch_geometric.collate import FixedSizeCollater
from poptorch_geometric.stream_packing_sampler import StreamPackingSampler


def graph(nodes, edges):
    return Data(
        x=torch.randn(nodes, 4),
        edge_index=torch.randint(nodes, (2, edges)),
        edge_attr=torch.randn(edges, 2),
        y=torch.randn(1),
        name="real",
    )


def graphs(count):
    return [graph(3 + i % 5, 4 + 3 * i % 7) for i in range(count)]


@pytest.mark.parametrize(("nodes", "count"), [(13, 4), (13, 7), (40, 6)])
def test_padding_leaves_the_real_graphs_alone(nodes, count):
    real = graphs(3)
    options = FixedSizeOptions(nodes, 50, count, 7, 8, 9, {"name": "padding"})
    batch, plain = FixedSizeCollater(options, True)(real), Batch.from_data_list(real)
    assert (batch.num_nodes, batch.num_edges, batch.num_graphs) == (nodes, 50, count)
    for name, mask, fill in (("x", "nodes", 7), ("edge_attr", "edges", 8), ("y", "graphs", 9)):
        mask = batch[f"{mask}_mask"]
        assert torch.equal(batch[name][mask], plain[name]) and (batch[name][~mask] == fill).all()
    assert torch.equal(batch.edge_index[:, batch.edges_mask], plain.edge_index)
    assert not batch.nodes_mask[batch.edge_index[:, ~batch.edges_mask]].any()
    assert batch.name == ["real"] * 3 + ["padding"] * (count - 3)


def test_too_large_a_batch_is_refused_or_trimmed():
    options, real = FixedSizeOptions(8, 30, 4), graphs(3)
    with pytest.raises(RuntimeError, match="Increase the maximum number of nodes"):
        FixedSizeCollater(options)(real)
    batch = FixedSizeCollater(options, True, trim_nodes=True)(real)
    assert batch.batch.bincount().min() > 0 and batch.num_nodes == 8
    assert not batch.nodes_mask[batch.edge_index[:, ~batch.edges_mask]].any()
    originals = {tuple(row) for one in real for row in one.x.tolist()}
    assert {tuple(row) for row in batch.x[batch.nodes_mask].tolist()} <= originals


def test_trimming_keeps_a_neighbourhoods_seeds():
    sample = graph(40, 60).update({"batch_size": 5})
    batch = FixedSizeCollater(FixedSizeOptions(8, 30), trim_nodes=True, trim_edges=True)([sample])
    assert torch.equal(batch.x[:5], sample.x[:5])


def test_packing_keeps_the_order_and_the_limits():
    data = [*graphs(20), graph(90, 4)]
    with pytest.raises(RuntimeError, match="single sample 20 with 90 nodes"):
        list(StreamPackingSampler(data, 4, 16, 30))
    batches = list(StreamPackingSampler(data, 4, 16, 30, allow_skip_data=True))
    assert [index for batch in batches for index in batch] == list(range(20))
    assert all(sum(data[i].num_nodes for i in batch) <= 16 for batch in batches)
    assert len(batches) < 10


def test_heterogeneous_graphs_are_padded_by_type():
    data = FakeHeteroDataset(4, avg_num_nodes=10, avg_degree=2, edge_dim=3)
    options = poptorch.Options().deviceIterations(2)
    loader = FixedSizeDataLoader(data, 3, options=options)
    (batch,), plain, sizes = loader, Batch.from_data_list(list(data)), loader.fixed_size_options
    assert batch.num_nodes == sizes.total_num_nodes
    for kind in plain.node_types:
        assert len(batch[kind].x) == 2 * sizes.num_nodes[kind]
        assert torch.equal(batch[kind].x[batch[kind].nodes_mask], plain[kind].x)
    for kind in plain.edge_types:
        assert batch[kind].edge_index.shape == (4, sizes.num_edges[kind])
        assert torch.equal(batch[kind].edge_attr[batch[kind].edges_mask], plain[kind].edge_attr)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = layers.GCNConv(4, 6, add_self_loops=False)
        self.second = layers.GATConv(6, 1, heads=2, concat=False, add_self_loops=False)

    def forward(self, batch):
        x = self.second(self.first(batch.x, batch.edge_index).relu(), batch.edge_index)
        errors = layers.global_add_pool(x, batch.batch, len(batch.y)).squeeze(1) - batch.y
        real = batch.graphs_mask if "graphs_mask" in batch else 1
        return poptorch.identity_loss(errors.square() * real, "sum")


@pytest.mark.parametrize("strategy", FixedSizeStrategy)
def test_training_equals_pygs_own(strategy):
    data, model = graphs(12), Regressor()
    reference, options = copy.deepcopy(model), poptorch.Options().deviceIterations(2)
    options.Training.gradientAccumulation(2).accumulationAndReplicationReductionType(
        poptorch.ReductionType.Sum
    )
    sizes = FixedSizeOptions(30, 40, 4)
    loader = FixedSizeDataLoader(
        data, 4, False, sizes, strategy, OverSizeStrategy.Error, options=options
    )
    trainer = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), 0.01))
    for batch in loader:
        trainer(batch)
    optimizer = torch.optim.SGD(reference.parameters(), 0.01)
    for start in (0, 6):
        optimizer.zero_grad()
        reference(Batch.from_data_list(data[start : start + 6])).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_the_manuals_example_trains():
    page = (Path(__file__).parents[2] / "docs/geometric.md").read_text()
    names = {"__name__": "manual"}
    exec(page.split("```python")[1].split("```")[0], names)
    assert 0 < names["loss"] < 10
