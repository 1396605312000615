"""The operators of PyG's compiled extensions. They take minutes to build, so loops stand in."""

import itertools
import math
import subprocess
import sys

import pytest
import torch
import torch_geometric
from scipy.interpolate import BSpline
from torch import nn
from torch_geometric import nn as layers
from torch_geometric.data.data import BaseData, Data

import poptorch
from poptorch_geometric import TrainingStepper
from tests.test_geometric.support import WithLoss


@pytest.fixture
def define():
    """Defines an operator as the extensions do, with a kernel that reads values."""
    libraries = []

    def operator(space, schema, kernel):
        libraries.append(library := torch.library.Library(space, "FRAGMENT"))
        library.impl(name := library.define(schema), kernel, "CompositeImplicitAutograd")
        return getattr(getattr(torch.ops, space), name)

    yield operator
    for library in libraries:
        library._destroy()


def knn(x, y, ptr_x, ptr_y, k, cosine, num_workers):
    ends = [[0, len(p)] if ptr is None else ptr.tolist() for p, ptr in ((x, ptr_x), (y, ptr_y))]
    pairs = []
    for own, asking in zip(*map(itertools.pairwise, ends), strict=True):
        for i in range(*asking):
            distances = sorted((math.dist(x[j].tolist(), y[i].tolist()), j) for j in range(*own))
            pairs += [(i, j) for _, j in distances[:k]]
    return torch.tensor(pairs).T


@pytest.fixture
def pyg_lib(define, monkeypatch):
    monkeypatch.setattr(torch_geometric.typing, "WITH_KNN", True)
    arguments = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y, int k, bool cosine, int workers"
    define("pyg", f"knn({arguments}) -> Tensor", knn)


@pytest.mark.parametrize(
    ("make", "widths"),
    [
        (lambda: layers.DynamicEdgeConv(nn.Linear(8, 3), k=3), [4]),
        (lambda: layers.GravNetConv(4, 3, 2, 5, k=3), [4]),
        (lambda: layers.XConv(4, 4, dim=3, kernel_size=2, dilation=2), [4, 3]),
    ],
)
def test_layers_that_search_train_as_pygs_do(pyg_lib, make, widths):
    stepper = TrainingStepper(WithLoss(make()), 0.01, torch.optim.SGD, rtol=1e-3, atol=1e-4)
    graphs = torch.tensor([0] * 5 + [2] * 4)
    stepper.run(2, (*(torch.randn(9, width) for width in widths), graphs))


def test_a_search_by_offsets(pyg_lib):
    given = torch.randn(7, 2), torch.randn(3, 2), torch.tensor([0, 4, 7]), torch.tensor([0, 1, 3])
    model = poptorch.inferenceModel(lambda *args: torch.ops.pyg.knn(*args, 2, False, 1))
    assert model(*given).tolist() == knn(*given, 2, False, 1).tolist()


def test_voxels(define):
    schema = "grid(Tensor pos, Tensor size, Tensor? start, Tensor? end) -> Tensor"
    grid = define("torch_cluster", schema, lambda pos, *_: pos.tolist())
    points, size = torch.tensor([[0.0, 0], [11, 9], [2, 8], [8, 3]]), torch.tensor([5.0, 4])
    model = poptorch.inferenceModel(lambda *args: grid(*args))
    assert model(points, size, None, None).tolist() == [0, 2 + 3 * 2, 3 * 2, 1]
    model.destroy()
    bounds = torch.tensor([-5.0, -1]), torch.tensor([16.0, 9])
    assert model(points, size, *bounds).tolist() == [1, 3 + 5 * 2, 1 + 5 * 2, 2 + 5]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("degree", [1, 2, 3])
def test_splines_in_torchscript(define, degree):
    for schema in (
        "spline_basis(Tensor x, Tensor sizes, Tensor is_open, int degree) -> (Tensor, Tensor)",
        "spline_weighting(Tensor x, Tensor weights, Tensor values, Tensor numbers) -> Tensor",
    ):
        define("torch_spline_conv", schema, lambda x, *_: x.tolist())

    @torch.jit.script
    def curve(points, weights, sizes, is_open, degree: int):
        values, numbers = torch.ops.torch_spline_conv.spline_basis(points, sizes, is_open, degree)
        ones = torch.ones_like(points)
        return torch.ops.torch_spline_conv.spline_weighting(ones, weights, values, numbers)

    points, weights = torch.rand(9, 1), torch.randn(6, 1, 2)
    model = poptorch.inferenceModel(lambda *args: curve(*args))
    found = model(points, weights, torch.tensor([6]), torch.ones(1, dtype=torch.uint8), degree)
    spline = BSpline(torch.arange(-degree, 7) / (6 - degree), weights[:, 0], degree)
    torch.testing.assert_close(found, torch.tensor(spline(points[:, 0])).float())


def test_the_first_graph_registers_its_parser():
    poptorch.registerCustomArgParser(BaseData, None)
    model = poptorch.inferenceModel(lambda graphs: graphs[0].x + 1)
    assert [int(model([Data(x=torch.tensor([n]))])) for n in (1, 5)] == [2, 6]


def test_static_layers_need_no_import():
    program = """
import poptorch, torch
from torch_geometric.utils import to_dense_batch
model = poptorch.inferenceModel(lambda x, batch: to_dense_batch(x, batch, 0, 2, 2)[0])
print(model(torch.tensor([4, 5, 6]), torch.tensor([0, 1, 1])).tolist())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "[[4, 0], [5, 6]]", done.stderr
