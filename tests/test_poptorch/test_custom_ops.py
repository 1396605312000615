"""``custom_op``: registered functions, and the shipped ones against their definitions."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_poptorch.support import Regression, assert_same_weights, batch, eager_steps, twins

GRAPHCORE, SDK = "ai.graphcore", "poptorch.custom_ops"


def run(name, domain, inputs, like, options=None, **attributes):
    def model(*inputs):
        return poptorch.custom_op(inputs, name, domain, 1, like, attributes)

    return poptorch.inferenceModel(model, options)(*inputs)


def test_a_registered_function_is_trained_through():
    @poptorch.registerCustomOp("Power", "test.training")
    def power(x, exponent, shifts):
        return x**exponent + sum(shifts)

    class Custom(Regression):
        def forward(self, x, target):
            x, attributes = self.first(x), {"exponent": 3, "shifts": [0.5, 1.0]}
            if poptorch.isRunningOnIpu():
                (x,) = poptorch.custom_op([x], "Power", "test.training", 1, [x], attributes)
            else:
                x = x * x * x + 1.5
            return x, F.mse_loss(self.second(x), target)

    model, reference = twins(Custom)
    poptorch.trainingModel(model)(*batch())
    eager_steps(reference)
    assert_same_weights(model, reference)


def test_a_version_comes_before_the_general_function():
    x = torch.tensor([4.0])
    poptorch.registerCustomOp("Root", "test.versions")(torch.sqrt)
    poptorch.registerCustomOp("Root", "test.versions", 2)(torch.neg)
    results = [poptorch.custom_op([x], "Root", "test.versions", v, [x])[0].item() for v in (1, 2)]
    assert results == [2, -4]


def test_the_error_for_an_unknown_operator_holds_code_that_mends_it():
    x = torch.ones(2)
    with pytest.raises(poptorch.Error) as caught:
        run("It's new", "test.unknown", [x, x], [x], gain=2.0)
    code = caught.value.message.split("\n\n")[1]
    code = "if True:\n" + code.replace("...", "(x0 + x1) * attributes['gain']")
    exec(code, {"poptorch": poptorch})
    assert run("It's new", "test.unknown", [x, x], [x], gain=2.0)[0].tolist() == [4, 4]


@pytest.mark.parametrize(
    ("like", "attributes", "error", "message"),
    [
        (torch.ones(3), {}, poptorch.Error, "Make them agree"),
        (torch.ones(2), {"beta": 1.0}, poptorch.Error, "does not take"),
        (torch.ones(2), {"alpha": None}, ValueError, "must be floats"),
        (torch.ones(2), {"alpha": [1, "a"]}, ValueError, "must all be the same"),
    ],
)
def test_misuse(like, attributes, error, message):
    with pytest.raises(error, match=message):
        run("LeakyRelu", "custom.ops", [torch.ones(2)], [like], **attributes)


def shipped_cases():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 4, 6, generator=generator)
    index, image = torch.tensor([[5, 0], [1, 1], [2, 3], [0, 4]]), x[None, None]
    blocks, matrix = torch.arange(8.0), torch.zeros(4, 4)
    matrix[:2, 2:], matrix[2:, :2] = blocks.view(2, 2, 2)
    sparse = {"n_rows": 4, "n_cols": 4, "block_size": 2, "rows": [0, 2], "cols": [2, 0]}
    sparse["values"] = blocks.tolist()
    half = {"exponent_bits": 5, "mantissa_bits": 10, "rounding": "nearest"}
    larger = nn.UpsamplingBilinear2d(scale_factor=2)(image)
    return [
        ("FastGatherLastDim", SDK, [x, index], {}, x[torch.arange(4)[:, None], index]),
        ("Embedding", SDK, [x.T.contiguous(), index], {}, x.T[index]),
        ("TorchSoftplus", SDK, [x], {"beta": 2.0, "threshold": 20.0}, (2 * x).exp().log1p() / 2),
        ("UpsampleBilinear2d", SDK, [image], {"align_corners": 1}, larger),
        ("LeakyRelu", "custom.ops", [x], {"alpha": 0.1}, x.maximum(x / 10)),
        ("RemapCE", GRAPHCORE, [x], {"grain_size": 8}, x),
        ("L1Distance", GRAPHCORE, [x, y], {}, (x[:, None] - y).abs().sum(2)),
        ("L2Distance", GRAPHCORE, [x, y], {}, (x[:, None] - y).norm(dim=2)),
        ("SimulatedQuant", GRAPHCORE, [x * 1e-4], half, (x * 1e-4).half().float()),
        ("StaticSparseMatmul", GRAPHCORE, [x], sparse | {"mode": "sparse_dense"}, matrix @ x),
        ("StaticSparseMatmul", GRAPHCORE, [x.T], sparse | {"mode": "dense_sparse"}, x.T @ matrix),
    ]


@pytest.mark.parametrize(("name", "domain", "inputs", "attributes", "expected"), shipped_cases())
def test_shipped_operators(name, domain, inputs, attributes, expected):
    (result,) = run(name, domain, inputs, [expected], **attributes)
    torch.testing.assert_close(result, expected, atol=1e-6 * expected.abs().max(), rtol=1e-5)


def test_ctc():
    log_probs = torch.randn(6, 2, 4).log_softmax(2)
    rest = [torch.tensor([[1, 2], [3, 0]]), torch.tensor([6, 4]), torch.tensor([2, 1])]
    expected = F.ctc_loss(log_probs, *rest, reduction="sum")
    loss, _ = run("Ctc", GRAPHCORE, [log_probs, *rest], [expected, log_probs], reduction="Sum")
    torch.testing.assert_close(loss, expected)


def test_non_maximum_suppression():
    boxes = torch.tensor([[[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6.0]]])
    scores = torch.tensor([[[0.9, 0.0], [0.8, 0.7], [0.3, 0.05]]])
    slots = torch.zeros(1, 4)
    like = [slots.int(), slots, torch.zeros(1, 4, 4), slots.int(), torch.zeros(1).int()]
    index, _, corners, classes, count = run(
        "Nms", GRAPHCORE, [scores, boxes], like, numDetections=4, scoreThreshold=0.1
    )
    assert (index.tolist(), count.item()) == ([[0, 1, 2, -1]], 3)
    assert classes[0, :3].tolist() == [0, 1, 0]
    torch.testing.assert_close(corners[:, :3], boxes)


def test_a_moving_average_moves_once_for_each_update():
    class Averaged(Regression):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(4))

        def forward(self, x, target):
            inputs = [self.first.bias, self.average, torch.tensor(0.9)]
            poptorch.custom_op(inputs, "ExpMovAvg", "com.acme", 1, [self.average])
            return super().forward(x, target)

    model, reference = twins(Averaged)
    options = poptorch.Options()
    options.Training.gradientAccumulation(4)
    poptorch.trainingModel(model, options)(*batch())
    torch.testing.assert_close(model.average, 0.1 * reference.first.bias.data)


class PerReplica(nn.Module):
    """Each replica passes its own weight through an operator, and weighs the results by ``x``."""

    def __init__(self, name, attributes):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.name, self.attributes = name, attributes

    def forward(self, x):
        (y,) = poptorch.custom_op([self.weight], self.name, GRAPHCORE, 1, [x], self.attributes)
        return y, poptorch.identity_loss(y * x, "sum")


def only_own_gradient(members, rank):
    return torch.stack([w if i == rank else w.detach() for i, w in enumerate(members)])


@pytest.mark.parametrize("groups", [[[0, 1, 2, 3]], [[0, 1], [2, 3]], [[0, 2], [1, 3]]])
@pytest.mark.parametrize(
    ("name", "attributes", "oracle"),
    [
        ("ReplicatedAllReduce", {}, lambda w, r: w.sum(0)),
        ("ReplicatedAllGather", {}, only_own_gradient),
        ("ReplicatedReduceScatter", {}, lambda w, r: w.sum(0).chunk(len(w))[r]),
        ("ReplicatedAllToAll", {}, lambda w, r: w.chunk(len(w), 1)[r]),
        ("ReplicatedAllReduceTP", {}, lambda w, r: only_own_gradient(w, r).sum(0)),
        (
            "ReplicatedAllReduceTP",
            {"backwards": 1},
            lambda w, r: w[r].detach() + (w - w.detach()).sum(0),
        ),
    ],
)
def test_collectives_and_their_gradients(name, attributes, oracle, groups):
    grouping = [4, groups[0][1], len(groups[0])]
    model = PerReplica(name, attributes | {"__collectiveReplicaGrouping": grouping})
    weight = model.weight.detach().clone().requires_grad_()
    results = {
        replica: oracle(weight[group], rank).flatten()
        for group in groups
        for rank, replica in enumerate(group)
    }
    expected = torch.cat([results[replica] for replica in sorted(itertools.chain(*groups))])
    x = torch.randn_like(expected)
    expected.backward(x)

    options = poptorch.Options().replicationFactor(4)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    trainer = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), 1.0))
    trainer.weight.replicaGrouping(
        poptorch.CommGroupType.NoGrouping, 0, poptorch.VariableRetrievalMode.OnePerGroup
    )
    torch.testing.assert_close(trainer(x)[0], expected)
    torch.testing.assert_close(model.weight.data, weight.data - weight.grad)
