"""Bad models and bad data raise, name the user's line, and change nothing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_engine.models import MODELS
from tests.test_engine.oracle import OPTIMIZERS, Run

BACKENDS = pytest.mark.parametrize("backend", ["direct", "inductor"])


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(4, 4))

    def forward(self, *inputs):
        return self.function(self.weight, *inputs)


def assert_same(model, state):
    torch.testing.assert_close(dict(model.state_dict()), dict(state), atol=0, rtol=0)


@BACKENDS
def test_bad_label_in_the_last_iteration_changes_nothing(backend):
    model, run = MODELS["batch-norm"](), Run()
    good = model.data(run.samples)
    expected, _ = run.plain_loop(model, [good, good])
    trainer = poptorch.trainingModel(model, run.options(backend), run.optimizer.build(model))
    trainer(*good)
    before = copy.deepcopy(model.state_dict())
    for label in (4, -1):
        bad = good[1].clone()
        bad[-1] = label
        with pytest.raises(poptorch.Error, match=rf"(?s)Label {label} is out.*F\.cross_entropy"):
            trainer(good[0], bad)
        assert_same(model, before)
    trainer(*good)
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), atol=1e-5, rtol=1e-4)


@BACKENDS
def test_bad_index_that_depends_on_weights_is_undone(backend):
    def function(weight, x):
        index = (x + weight.detach().sum() * 0).long().flatten()
        return poptorch.identity_loss(weight[index].square(), "sum")

    def trained(*batches):
        torch.manual_seed(0)
        model, run = Wrapped(function), Run(OPTIMIZERS["adam"], micro_batch=1)
        trainer = poptorch.trainingModel(model, run.options(backend), run.optimizer.build(model))
        for batch in batches:
            if batch.max() < 4:
                trainer(batch)
            else:
                with pytest.raises(poptorch.Error, match=r"(?s)Index 77 .*weight\[index\]"):
                    trainer(batch)
        return model

    good, bad = torch.arange(8.0) % 4, torch.tensor([0.0, 1, 2, 3, 0, 1, 2, 77])
    assert_same(trained(good, bad, good), trained(good, good).state_dict())


@pytest.mark.parametrize(
    "function",
    [
        lambda w, i: F.embedding(i, w),
        lambda w, i: w[i],
        lambda w, i: w[:, i],
        lambda w, i: w.gather(1, i.view(1, -1).expand(4, -1)),
        lambda w, i: w.index_select(0, i),
        lambda w, i: w.index_add(0, i, w[:2]),
        lambda w, i: w.scatter(0, i.view(2, 1), 1.0),
        lambda w, i: w.index_put((i,), w[0]),
        lambda w, i: w.take(i * 4),
        lambda w, i: F.nll_loss(w[:2], i),
        lambda w, i: 8 // (4 - i),
    ],
)
def test_every_kind_of_index(function):
    model, good = Wrapped(function), torch.tensor([1, 3])
    wrapper = poptorch.inferenceModel(model)
    with pytest.raises(poptorch.Error, match=r"out of range|division by zero"):
        wrapper(torch.tensor([1, 4]))
    torch.testing.assert_close(wrapper(good), model(good), check_dtype=False)


def branching(weight, x):
    if (x @ weight).sum() > 0:
        x = x + 1
    return F.mse_loss(x @ weight, x)


def selecting(weight, x):
    return poptorch.identity_loss((x @ weight)[x > 0], "sum")


def two_losses(weight, x):
    return F.mse_loss(x @ weight, x) + F.l1_loss(x @ weight, x)


@torch.library.custom_op("tremula_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def uncapturable(weight, x):
    return F.mse_loss(opaque(x) @ weight, x)


def through_numpy(weight, x):
    return F.mse_loss(torch.from_numpy(x.numpy()) @ weight, x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branching, r"torch\.where.*if \(x @ weight\)\.sum\(\) > 0"),
        (selecting, r"static shapes.*\[x > 0\]"),
        (two_losses, r"Multiple independent losses.*identity_loss.*F\.l1_loss"),
        (lambda weight, x: x @ weight, r"Couldn't find a loss"),
        (uncapturable, r"tremula_tests.opaque.*register_fake.*opaque\(x\)"),
        (through_numpy, r"value in Python.*x\.numpy\(\)"),
    ],
)
def test_what_cannot_be_captured(function, message):
    model, x = Wrapped(function), torch.randn(2, 4)
    before = copy.deepcopy(model.state_dict())
    trainer = poptorch.trainingModel(model)
    with pytest.raises(poptorch.Error, match="(?s)" + message):
        trainer(x)
    assert_same(model, before)
    torch.testing.assert_close(model.weight @ x.T, before["weight"] @ x.T)


def test_branch_on_constants_is_allowed():
    def function(weight, x):
        lengths = torch.tensor([1, 2]).cumsum(0)
        return x[: int(lengths[1])] @ weight if lengths.max() > 2 else x

    model, x = Wrapped(function), torch.randn(5, 4)
    torch.testing.assert_close(poptorch.inferenceModel(model)(x), model(x))


@pytest.mark.parametrize("x", [-1.0, 0.0], ids=["forward", "backward"])
def test_floating_point_exceptions(x):
    model = Wrapped(lambda w, x: poptorch.identity_loss((w.abs() * x).sqrt(), "sum"))
    before, options = copy.deepcopy(model.state_dict()), poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    trainer = poptorch.trainingModel(model, options)
    with pytest.raises(poptorch.Error, match="Floating point exception"):
        trainer(torch.tensor([x]))
    assert_same(model, before)
    assert trainer(torch.ones(1)).isfinite()


def test_indices_that_a_buffer_holds_are_checked():
    class Positions(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(4, 2)
            self.register_buffer("positions", torch.arange(4))

        def forward(self, x):
            return x + self.table(self.positions)

    model, x = Positions(), torch.randn(4, 2)
    wrapper = poptorch.inferenceModel(model)
    torch.testing.assert_close(wrapper(x), model(x))
    model.positions += 1
    wrapper.copyWeightsToDevice()
    with pytest.raises(poptorch.Error, match="Index 4 is out of range"):
        wrapper(x)


@pytest.mark.parametrize("label", [4, -2, 10**9])
def test_a_bad_label_in_a_list_of_labels_changes_nothing(label):
    model, run = Wrapped(lambda w, x, y: F.multilabel_margin_loss(x @ w, y)), Run()
    before, labels = copy.deepcopy(model.state_dict()), torch.tensor([[1, 0, -1, 0]] * run.samples)
    labels[-1, 1] = label
    trainer = poptorch.trainingModel(model, run.options(), run.optimizer.build(model))
    with pytest.raises(poptorch.Error, match=f"Label {label} is out"):
        trainer(torch.randn(run.samples, 4), labels)
    assert_same(model, before)


def test_an_interrupt_does_not_keep_updates_made_from_a_bad_index(monkeypatch):
    def interrupt(self):
        monkeypatch.undo()
        raise KeyboardInterrupt

    model, run = (
        Wrapped(lambda w, i: F.mse_loss(w[w.argmax() // 4 + i], w[:1] + 1)),
        Run(micro_batch=1),
    )
    before = copy.deepcopy(model.state_dict())
    trainer = poptorch.trainingModel(model, run.options(), run.optimizer.build(model))
    indices = torch.tensor([99] + [0] * (run.samples - 1))
    trainer.compile(indices)
    monkeypatch.setattr("tremula.runtime.interrupts.DeferredInterrupt.deliver", interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer(indices)
    assert_same(model, before)


def test_an_index_computed_from_positions_alone_needs_no_copy_of_the_state():
    """As T5's buckets of relative positions are."""

    def function(weight, x, last):
        buckets = torch.arange(1.0, last).log().long()
        return poptorch.identity_loss(weight[buckets] * x, "sum")

    trainer = poptorch.trainingModel(Wrapped(lambda weight, x: function(weight, x, 50)))
    trainer(torch.ones(4))
    assert not trainer._executable._runner._late_checks
    with pytest.raises(poptorch.Error, match="Index 4 is out of range"):
        poptorch.trainingModel(Wrapped(lambda weight, x: function(weight, x, 60)))(torch.ones(4))


def test_an_index_that_many_layers_read_is_checked_once_and_only_before_the_step():
    def function(weight, edges):
        for _ in range(3):
            sent = weight.index_select(0, edges[0])
            weight = weight.scatter_add(0, edges[1][:, None].expand_as(sent), sent)
        return poptorch.identity_loss(weight[:3][edges[1]], "sum")

    trainer = poptorch.trainingModel(Wrapped(function))
    trainer(torch.tensor([[3, 1], [2, 2]]))
    step = trainer._executable.transformed
    assert len(step.checks) == 3
    assert not any(routine.graph.uses({torch.ops.aten.where.self}) for routine in step.routines)
    for edges, size in (([[4, 1], [2, 2]], 4), ([[3, 1], [2, 4]], 4), ([[3, 1], [2, 3]], 3)):
        with pytest.raises(poptorch.Error, match=f"Index {size} is out of range .* size {size}"):
            trainer(torch.tensor(edges))
