"""What stands in for PyG's dynamic code, against that code and against brute force."""

import math

import pytest
import torch
from torch_geometric import nn as layers

import poptorch
from poptorch_geometric import TrainingStepper, ops
from tests.test_geometric.support import WithLoss

EDGES = torch.tensor([[0, 1, 2, 2, 3, 4, 5, 5], [1, 0, 2, 1, 1, 3, 4, 0]])
LOOPED = torch.cat([EDGES[:, 3:], torch.arange(6).expand(2, -1)], 1)
KINDS = torch.tensor([0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (lambda: layers.ClusterGCNConv(4, 3, diag_lambda=0.5), (EDGES,)),
        (lambda: layers.ClusterGCNConv(4, 3, 0.5, add_self_loops=False), (LOOPED,)),
        (lambda: layers.MFConv(4, 3, max_degree=2), (EDGES,)),
        (lambda: layers.HeteroLinear(4, 3, 2), (KINDS,)),
        (lambda: layers.InstanceNorm(4, affine=True, track_running_stats=True), (KINDS, 2)),
    ],
)
def test_layers_train_as_pygs_do(make, arguments):
    forward = type(layer := make()).forward
    stepper = TrainingStepper(WithLoss(layer), 0.1, torch.optim.SGD, rtol=1e-4, atol=1e-5)
    stepper.run(3, (torch.randn(6, 4), *arguments))
    torch.testing.assert_close(stepper.ipu_model.state_dict(), stepper.cpu_model.state_dict())
    assert type(layer).forward is forward


def pairs(edges):
    return {(a, b) for a, b in edges.T.tolist() if a >= 0}


def nearest(x, y, batch_x, batch_y, count, within=math.inf, itself=True):
    found = set()
    for i, point in enumerate(y):
        distances = [(math.dist(point, other), j) for j, other in enumerate(x)]
        own = [(d, j) for d, j in distances if batch_x[j] == batch_y[i] and (itself or i != j)]
        found |= {(i, j) for d, j in sorted(own)[:count] if d <= within}
    return found


def test_searches_have_static_shapes_in_a_compiled_model():
    x, y = torch.randn(12, 3), torch.randn(5, 3)
    batch_x, batch_y = torch.tensor([0] * 10 + [1] * 2), torch.tensor([0, 0, 0, 1, 1])

    def model(x, y, batch_x, batch_y):
        return (
            layers.knn(x, y, 3, batch_x, batch_y),
            layers.radius(x, y, 1.5, batch_x, batch_y, 4),
            layers.knn_graph(x, 3, batch_x).flip(0),
            layers.radius_graph(x, 1.5, batch_x, max_num_neighbors=4, flow="target_to_source"),
        )

    found = poptorch.inferenceModel(model)(x, y, batch_x, batch_y)
    assert [edges.shape[1] for edges in found] == [15, 20, 36, 48]
    assert list(map(pairs, found)) == [
        nearest(x, y, batch_x, batch_y, 3),
        nearest(x, y, batch_x, batch_y, 4, 1.5),
        nearest(x, x, batch_x, batch_x, 3, itself=False),
        nearest(x, x, batch_x, batch_x, 4, 1.5, itself=False),
    ]


def test_interpolation_weights_by_inverse_squared_distance():
    features, positions = (
        torch.tensor([[1.0], [10.0], [100.0]]),
        torch.tensor([[0.0], [3.0], [1.1]]),
    )
    graphs = torch.tensor([0, 0, 1]), torch.tensor([0])
    found = ops.knn_interpolate(features, positions, torch.tensor([[1.0]]), *graphs)
    torch.testing.assert_close(found, torch.tensor([[(1 + 10 / 4) / (1 + 1 / 4)]]))
