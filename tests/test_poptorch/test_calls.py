"""Arguments, results and batching."""

import collections
import dataclasses
import io
import linecache

import pytest
import torch
from torch import nn

import poptorch
from poptorch import OutputMode
from tests.test_poptorch.support import Regression, assert_same_weights, batch, eager_steps, twins

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    value: torch.Tensor
    label: str = "box"


def line_of(error):
    file, _, line = error.location.rpartition(":")
    assert file == __file__
    return linecache.getline(file, int(line)).strip()


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("mode", list(OutputMode))
def test_output_modes_in_inference(mode, replicas):
    options = poptorch.Options().deviceIterations(4).replicationFactor(replicas).outputMode(mode, 2)
    x = torch.randn(4, replicas, 3, 5)
    rows, total = poptorch.inferenceModel(lambda x: (x * 2, x.sum()), options)(x.flatten(0, 2))
    kept = {
        OutputMode.Final: x[-1:],
        OutputMode.Sum: x.sum(0, keepdim=True),
        OutputMode.EveryN: x[1::2],
    }.get(mode, x)
    torch.testing.assert_close(rows, kept.flatten(0, 2) * 2)
    torch.testing.assert_close(total, kept.sum((2, 3)).flatten().squeeze(0))


@pytest.mark.parametrize("reduction", [poptorch.ReductionType.Mean, poptorch.ReductionType.Sum])
def test_accumulation_and_replicas_reduce_gradients(reduction):
    model, reference = twins()
    options = poptorch.Options().replicationFactor(2).outputMode(OutputMode.All)
    options.Training.gradientAccumulation(2).accumulationAndReplicationReductionType(reduction)
    x, target = batch()
    out, losses = poptorch.trainingModel(model, options)(x, target)
    torch.testing.assert_close(out, reference(x))
    torch.testing.assert_close(losses, (reference(x) - target).square().mean(1))
    lr = 0.01 if reduction == poptorch.ReductionType.Mean else 0.04
    eager_steps(reference, torch.optim.SGD(reference.parameters(), lr))
    assert_same_weights(model, reference)


def test_containers_keep_their_types():
    def function(pair, table, *rest, box, scale=2):
        total = pair.left + pair.right[0] - table["b"] + rest[0]
        return {"total": total * scale, "more": [Box(box.value + table["a"]), None, Pair(total, 1)]}

    model = poptorch.inferenceModel(function)
    for keys in ("ab", "ba"):
        a, b, c, d, e, f = torch.randn(6, 2)
        args = (Pair(a, [b]), dict(zip(keys, (c, d), strict=True)), e)
        result, expected = model(*args, box=Box(f)), function(*args, box=Box(f))
        box, nothing, pair = result["more"]
        assert (type(box), box.label, nothing, type(pair), pair.right) == (
            Box,
            "box",
            None,
            Pair,
            1,
        )
        torch.testing.assert_close(box.value, expected["more"][0].value)
        torch.testing.assert_close(result["total"], expected["total"])


def test_custom_argument_parser():
    class Graph:
        def __init__(self, nodes):
            self.nodes = nodes

    class Parser(poptorch.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.nodes

        def reconstruct(self, original_structure, tensor_iterator):
            return Graph(next(tensor_iterator))

    poptorch.registerCustomArgParser(Graph, Parser())
    try:
        options = poptorch.Options().deviceIterations(2)
        model = poptorch.inferenceModel(lambda graph: Graph(graph.nodes.sum()), options)
        assert model(Graph(torch.arange(4.0))).nodes.tolist() == [1, 5]
        assert model(Graph(torch.ones(4))).nodes.tolist() == [2, 2]
    finally:
        poptorch.registerCustomArgParser(Graph, None)


def test_wide_types_are_narrowed():
    model = poptorch.inferenceModel(lambda x: (x + 1, x.argmax()))
    plus, index = model(torch.tensor([1.0, 3.0], dtype=torch.float64))
    assert (plus.dtype, index.dtype) == (torch.float32, torch.int32)
    assert (plus.tolist(), index.item()) == ([2, 4], 1)


def test_host_tensors_return_as_constants():
    constant = torch.arange(3)
    model = poptorch.inferenceModel(lambda x: (constant, x), poptorch.Options().deviceIterations(2))
    with pytest.warns(UserWarning, match="is on cpu"):
        first, second = model(torch.ones(2))
    assert first is constant
    assert second.tolist() == [1, 1]


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t()])
def test_changes_to_inputs_reach_the_caller(view):
    x = torch.arange(4.0).view(2, 2)
    model = poptorch.inferenceModel(lambda x: x.mul_(2).sum())
    assert [model(view(x)).item() for _ in range(2)] == [12, 24]
    assert x.tolist() == [[0, 4], [8, 12]]


def test_outputs_refuse_backward_but_can_be_saved():
    _, loss = poptorch.trainingModel(Regression())(*batch())
    with pytest.raises(poptorch.Error, match=r"backward\(\) cannot be called"):
        loss.backward()
    file = io.BytesIO()
    torch.save(loss, file)
    assert torch.load(io.BytesIO(file.getvalue())) == loss


ONE = torch.ones(2)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((torch.ones(3), [ONE, 1]), {}, poptorch.Error, "Shape mismatch for x"),
        ((ONE.int(), [ONE, 1]), {}, poptorch.Error, "Data type mismatch for x"),
        ((ONE, (ONE, 1)), {}, poptorch.Error, "Type mismatch for items"),
        ((ONE, [ONE]), {}, poptorch.Error, "Length mismatch for items"),
        ((ONE, [ONE, 2]), {}, poptorch.Error, r"Value mismatch for items\[1\]"),
        ((ONE, [ONE, 1]), {"scale": 3}, poptorch.Error, "Value mismatch for scale"),
        ((ONE,), {}, poptorch.Error, "Mandatory parameter items missing"),
        ((ONE, [ONE, 1]), {"x": ONE}, AssertionError, "passed more than once"),
        ((ONE, [ONE, 1]), {"y": ONE}, AssertionError, "y is not a valid parameter"),
        ((ONE, [ONE, 1], 2, 3), {}, AssertionError, "Too many arguments"),
    ],
)
def test_a_changed_call_raises_and_the_model_survives(args, kwargs, error, message):
    model = poptorch.inferenceModel(lambda x, items, scale=2: (x + items[0] + items[1]) * scale)
    model(ONE, [ONE, 1])
    with pytest.raises(error, match=message) as caught:
        model(*args, **kwargs)
    if error is poptorch.Error:
        assert line_of(caught.value) == "model(*args, **kwargs)"
    assert model(items=[ONE, 1], x=ONE * 2).tolist() == [8, 8]


def test_omitting_a_constant_that_was_not_the_default_raises():
    model = poptorch.inferenceModel(lambda x, scale=2: x * scale)
    model(ONE, 3)
    with pytest.raises(poptorch.Error, match="expected 3 but got 2"):
        model(ONE)


def test_a_batch_that_does_not_divide():
    model = poptorch.inferenceModel(torch.neg, poptorch.Options().deviceIterations(2))
    with pytest.raises(AssertionError, match=r"batch dimension \(3\) must be a multiple"):
        model(torch.ones(3))
    assert model(ONE).tolist() == [-1, -1]


def test_a_branch_on_values_names_its_line():
    def function(x):
        if x.sum() > 0:
            return x
        return -x

    with pytest.raises(poptorch.Error, match=r"torch\.where") as caught:
        poptorch.inferenceModel(function)(ONE)
    assert line_of(caught.value) == "if x.sum() > 0:"
    assert not poptorch.isRunningOnIpu()


def test_there_must_be_exactly_one_loss():
    class TwoLosses(Regression):
        def forward(self, x, target):
            out, loss = super().forward(x, target)
            return loss + nn.functional.l1_loss(out, target)

    with pytest.raises(poptorch.Error, match="Couldn't find a loss"):
        poptorch.trainingModel(Regression())(batch()[0])
    with pytest.raises(poptorch.Error, match=r"Multiple independent losses.*identity_loss"):
        poptorch.trainingModel(TwoLosses())(*batch())


@pytest.mark.parametrize(("reduction", "gradient"), [("sum", 2.0), ("mean", 1.0), ("none", 2.0)])
def test_identity_loss_marks_what_is_trained(reduction, gradient):
    class Scaled(nn.Linear):
        def forward(self, x):
            return 5 * poptorch.identity_loss(super().forward(x), reduction)

    model = Scaled(1, 1, bias=False)
    before = model.weight.item()
    poptorch.trainingModel(model)(torch.ones(2, 1))
    assert model.weight.item() == pytest.approx(before - 0.01 * gradient)


def test_a_bad_label_leaves_the_weights_alone():
    class Classifier(nn.Linear):
        def forward(self, x, labels):
            return nn.functional.cross_entropy(super().forward(x), labels)

    model, reference = twins(lambda: Classifier(3, 2))
    trainer = poptorch.trainingModel(model)
    with pytest.raises(poptorch.Error) as caught:
        trainer(torch.ones(2, 3), torch.tensor([0, 2]))
    assert "cross_entropy" in line_of(caught.value)
    assert_same_weights(model, reference)
    assert trainer(torch.ones(2, 3), torch.tensor([0, 1])).isfinite()


def test_synthetic_data_replaces_the_inputs():
    model = poptorch.inferenceModel(torch.neg, poptorch.Options().enableSyntheticData(True))
    first = model(torch.zeros(500))
    assert first.std() == pytest.approx(1, abs=0.2)
    assert torch.equal(model(torch.ones(500)), first)


def test_strided_group_norm():
    options = poptorch.Options()
    options.Popart.set("groupNormStridedChannelGrouping", True)
    norm, x = nn.GroupNorm(2, 6), torch.randn(2, 6, 5)
    nn.init.normal_(norm.weight)
    expected = torch.empty_like(x)
    for group in range(2):
        expected[:, group::2] = nn.functional.layer_norm(x[:, group::2], (3, 5))
    actual = poptorch.inferenceModel(norm, options)(x)
    torch.testing.assert_close(actual, expected * norm.weight[:, None])


def test_random_state_repeats_a_run():
    def dropout(seed):
        return poptorch.inferenceModel(nn.Dropout(), poptorch.Options().randomSeed(seed))

    model, x = dropout(1), torch.ones(64)
    first = model(x)
    state = model.rng_state
    second = model(x)
    model.rng_state = state
    assert torch.equal(model(x), second)
    assert not torch.equal(first, second)
    assert torch.equal(dropout(1)(x), first)
    assert not torch.equal(dropout(2)(x), first)


def test_is_running_on_ipu():
    def function(x):
        return x + poptorch.isRunningOnIpu()

    assert poptorch.inferenceModel(function)(ONE).tolist() == [2, 2]
    assert function(ONE).tolist() == [1, 1]


def test_arguments_find_their_places_however_they_are_passed():
    default = torch.tensor([7.0])
    compiled = poptorch.inferenceModel(lambda a, b, c=default: a * 100 + b * 10 + c)
    one, two, three = torch.tensor([[1.0], [2.0], [3.0]])
    for _ in range(2):
        assert compiled(b=one, a=one, c=one).item() == 111
        assert compiled(b=two, a=one, c=three).item() == 123
        assert compiled(one, c=three, b=two).item() == 123
        assert compiled(b=one, a=two).item() == 217
        assert compiled(three, two, one).item() == 321
    with pytest.raises(poptorch.Error, match="Shape mismatch for a"):
        compiled(b=two, a=torch.ones(2), c=three)
