import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_kernels.support import assert_within, bound, check_training, scrambled
from tremula.kernels import cross_entropy, losses
from tremula.kernels.cross_entropy import CrossEntropy, output_losses

ALONE, FUSED = "cross-entropy", "output layer with cross-entropy"
ROWS, CLASSES = [0, 1, 2, 7, 33, 100], [1, 2, 7, 16, 17, 100, 1500]


@pytest.fixture(autouse=True)
def calls_are_free(monkeypatch):
    """So that small tensors choose between the two rows as large ones do."""
    monkeypatch.setattr(losses, "CALL", 0)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_BUFFER", 1)
    monkeypatch.setattr(cross_entropy, "_CHUNK_ROWS", 8)


def draw_labels(draw, rows, classes):
    ignored = draw.choice([-100, 0])
    dropped = torch.rand(rows) < draw.choice([0, 0.5, 0.9, 1])
    return scrambled(draw, torch.randint(classes, [rows]).masked_fill(dropped, ignored)), ignored


def spoil(draw, x, labels, ignored):
    if len(live := (labels != ignored).nonzero()) and draw.random() < 0.2:
        x[live[0], -1] = draw.choice([float("nan"), float("inf")])


def compare(ours, theirs, operands, gradient, error):
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in operands]
    found, exact = ours(*operands), theirs(*wide)
    assert_within(found.detach(), exact.detach(), error)
    found.backward(gradient)
    exact.backward(gradient.double())
    for x, oracle in zip(operands, wide, strict=True):
        if x.requires_grad:
            assert_within(x.grad, oracle.grad, error, "a gradient")


@pytest.mark.parametrize("seed", range(60))
def test_any_logits(seed, threads):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, classes = draw.choice(ROWS), draw.choice(CLASSES)
    logits = scrambled(draw, torch.randn(rows, classes) + draw.choice([0, 500]))
    labels, ignored = draw_labels(draw, rows, classes)
    spoil(draw, logits, labels, ignored)
    if classes > 2:
        logits[labels != 1, 1] = -float("inf")
    compare(
        lambda x: CrossEntropy.apply(x, labels, ignored),
        lambda x: F.cross_entropy(x, labels, ignore_index=ignored, reduction="none"),
        [logits.requires_grad_()],
        scrambled(draw, torch.randn(rows)),
        bound(ALONE),
    )


@pytest.mark.parametrize("seed", range(80))
def test_any_output_layer(seed, threads, small_chunks):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, classes, width = draw.choice(ROWS), draw.choice(CLASSES), draw.choice([1, 5, 48])
    dtype, error = draw.choice([(torch.float32, bound(FUSED))] * 3 + [(torch.bfloat16, 0.04)])
    operands = [torch.randn(rows, width), torch.randn(width, classes) / width**0.5]
    operands += [torch.randn(classes)] * draw.randrange(2)
    operands = [scrambled(draw, x.to(dtype)) for x in operands]
    labels, ignored = draw_labels(draw, rows, classes)
    spoil(draw, operands[0], labels, ignored)
    for x in draw.sample(operands, draw.randint(1, len(operands))):
        x.requires_grad_()
    summed = draw.random() < 0.5

    def theirs(x, weight, bias=0):
        return F.cross_entropy(x @ weight + bias, labels, ignore_index=ignored, reduction="none")

    compare(
        lambda x, weight, bias=None: output_losses(x, weight, bias, labels, ignored, summed),
        theirs,
        operands,
        torch.full([rows], 0.3) if summed else torch.randn(rows),
        error,
    )


def test_a_label_out_of_range_reads_nothing():
    found = cross_entropy.cross_entropy(torch.zeros(3, 1), torch.tensor([-5, 0, 10**9]), -100)
    assert found.isnan().tolist() == [True, False, True]


class Tagger(nn.Module):
    def __init__(self, loss, bias=True):
        super().__init__()
        self.body, self.head = nn.Linear(5, 4), nn.Linear(4, 11, bias=bias)
        self.offset = nn.Parameter(torch.randn(1, 11))
        self.register_buffer("weights", torch.rand(11))
        self.loss = loss

    def forward(self, x, labels):
        logits = self.head(self.body(x).tanh())
        *others, loss = (
            found if isinstance(found := self.loss(self, logits, labels), tuple) else [found]
        )
        return *others, poptorch.identity_loss(loss, "none")


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def data():
    torch.manual_seed(0)
    labels = torch.randint(11, [4, 11])
    return torch.randn(4, 11, 5), labels.masked_fill(torch.rand(4, 11) < 0.4, -100)


FORMS = {
    "mean": (FUSED, lambda m, z, y: flat(z, y)),
    "sum": (FUSED, lambda m, z, y: flat(z, y, reduction="sum")),
    "none": (FUSED, lambda m, z, y: flat(z, y, reduction="none").square().mean()),
    "class weights": (FUSED, lambda m, z, y: flat(z, y, weight=m.weights)),
    "shifted": (FUSED, lambda m, z, y: flat(z[:, :-1].contiguous(), y[:, 1:])),
    "classes second": (FUSED, lambda m, z, y: F.cross_entropy(z.transpose(1, 2), y)),
    "time first": (FUSED, lambda m, z, y: flat(z.transpose(0, 1)[::2], y.T[::2])),
    "two steps": (FUSED, lambda m, z, y: F.nll_loss(z.log_softmax(-1)[:, 0:3].mT, y[:, :3])),
    "later bias": (FUSED, lambda m, z, y: flat(z + m.offset, y)),
    "returns logits": (ALONE, lambda m, z, y: (z, flat(z, y))),
    "some classes": (ALONE, lambda m, z, y: flat(z[..., 1:], y.clamp(max=9))),
    "bias of rows": (ALONE, lambda m, z, y: flat(z + m.offset.T * z, y)),
    "classes are time": (None, lambda m, z, y: F.cross_entropy(z, y)),
    "other axis": (None, lambda m, z, y: F.nll_loss(z.log_softmax(1).flatten(0, 1), y.flatten())),
    "smoothed": (None, lambda m, z, y: flat(z, y, label_smoothing=0.1)),
}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("form", FORMS)
def test_training(form, accumulation, small_chunks):
    row, loss = FORMS[form]
    summary = check_training(Tagger(loss, bias=form != "later bias"), data(), [], accumulation)
    assert {ALONE, FUSED} & set(summary.kernels) == {row} - {None}


def test_frozen_output_layer_under_inductor():
    model = Tagger(FORMS["shifted"][1])
    model.head.requires_grad_(False)
    check_training(model, data(), [FUSED], 2, "inductor")


@pytest.mark.parametrize("frozen", [False, True])
def test_no_live_row_gives_nan_and_changes_nothing(frozen):
    model, (x, labels) = Tagger(FORMS["mean"][1]), data()
    model.head.requires_grad_(not frozen)
    before = copy.deepcopy(model.state_dict())
    trainer = poptorch.trainingModel(model, optimizer=poptorch.optim.SGD(model.parameters(), 1))
    assert trainer(x, torch.full_like(labels, -100))[0].isnan()
    torch.testing.assert_close(model.state_dict(), before)


def test_autocast():
    class Narrow(Tagger):
        def forward(self, x, labels):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x, labels)

    check_training(Narrow(FORMS["shifted"][1]), data(), [FUSED], error=0.03)
