import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_kernels.support import assert_within, bound, check_training, scrambled
from tremula.graph import new_bytes
from tremula.kernels.embeddings import add_rows, spread_rows, sum_bags, summed_rows

HEIGHT, WIDTH = 211, 6


def table_of(draw, height, width):
    table = torch.randn(height, width)
    if table.numel() and draw.random() < 0.3:
        table[0, -1] = draw.choice([float("nan"), float("inf")])
    return scrambled(draw, table)


def test_summed_rows(threads):
    draw = random.Random(threads)
    torch.manual_seed(0)
    for _ in range(60):
        height, count = draw.choice([1, 7, 1025, 5000]), draw.choice([0, 1, 9, 2000])
        source = table_of(draw, draw.choice([1, 40]), draw.choice([0, 1, 13, 64, 150]))
        indices = scrambled(draw, torch.randint(-height, height + 1, (count,)))
        origins = scrambled(draw, torch.randint(len(source), (count,)))
        scales = scrambled(draw, torch.randn(count)) if count > 9 or draw.random() < 0.5 else None
        terms = source.double()[origins] * (1 if scales is None else scales[:, None])
        exact = terms.new_zeros(height, source.shape[1])
        exact.index_put_((indices[indices < height],), terms[indices < height], accumulate=True)
        rows, sums = summed_rows(indices, source, origins, scales, height)
        assert len(rows.unique()) == len(rows) == min(count, height)
        assert_within(spread_rows(rows, sums, height), exact, bound("lookup gradient"))
        table, factor = table_of(draw, *exact.shape), torch.tensor(0.3)
        found = add_rows(table, factor, indices, source, origins, scales)
        assert_within(found, table + factor * exact, bound("row update"))


def test_sums_of_bags(threads):
    draw = random.Random(threads)
    torch.manual_seed(0)
    for _ in range(40):
        table = table_of(draw, draw.choice([1, 50]), draw.choice([0, 1, 13, 64, 150]))
        shape = [*draw.choice([[], [0], [3, 2], [70]]), draw.choice([0, 1, 5, 40])]
        indices = scrambled(draw, torch.randint(len(table), shape))
        exact = 0.5 * table.double()[indices].sum(-2)
        assert_within(sum_bags(table, indices, 0.5), exact, bound("pooled lookup"))


def bags(table, x, **settings):
    return F.embedding_bag(x.flatten(), table, torch.tensor([0, 2, 2, 9]), **settings)


LOOKUPS = {
    "mean": lambda table, x: F.embedding(x, table, padding_idx=3).mean(1),
    "sum over the batch": lambda table, x: F.embedding(x, table).sum(0, keepdim=True),
    "several": lambda table, x: (
        F.embedding(x, table).sin().sum(1) * table[x[:, 0] - 9] + table.index_select(0, x[:, 1])
    ),
    "bags": lambda table, x: bags(table, x, mode="mean", padding_idx=3),
    "weighted bags": lambda table, x: (
        bags(table, x, mode="sum", per_sample_weights=(x.flatten() + 1).to(table.dtype) / 4)
        + F.embedding_bag(x, table, mode="mean", include_last_offset=True)
    ),
    "tied": lambda table, x: (table[x].sum(1) + F.embedding(x[:, 0], table)) @ table.t(),
    "computed table": lambda table, x: F.embedding(x, table.tanh() * table[:, :1].detach()).sum(1),
}
NEAR_MISSES = {
    "largest of bags": lambda table, x: bags(table, x, mode="max"),
    "by frequency": lambda table, x: F.embedding(x, table, scale_grad_by_freq=True).sum(2),
    "columns": lambda table, x: table.index_select(1, x[0] % WIDTH)[:4],
    "elements": lambda table, x: table[x, x % WIDTH],
}


class Lookup(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.table, self.function = nn.Parameter(torch.randn(HEIGHT, WIDTH) / 2), function

    def forward(self, x):
        return poptorch.identity_loss(self.function(self.table, x).sin().sum(), "mean")


def items(micro_batches=1):
    """With repeats, and the padding."""
    return torch.randint(12, (4 * micro_batches, 5)) * torch.tensor([1, 1, 1, 3, 19])


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", LOOKUPS)
def test_training(name, accumulation):
    rows = ["lookup gradient", "row update", *["pooled lookup"] * (name == "mean")]
    check_training(Lookup(LOOKUPS[name]), [items(accumulation)], rows, accumulation)


def test_a_reader_of_the_whole_gradient_gets_it():
    model = Lookup(lambda table, x: F.embedding(x, table * table[:, :1]))
    check_training(model, [items()], ["lookup gradient"])


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    assert "lookup gradient" not in check_training(Lookup(NEAR_MISSES[name]), [items()], []).kernels


def trained(model, optimizer, batches, configure):
    options = poptorch.Options()
    options.Tremula.backend("direct")
    configure(options)
    trainer = poptorch.trainingModel(model, options, optimizer(model.parameters()))
    for x in batches:
        trainer(x)
    routines = trainer._executable.transformed.routines
    trainer.destroy()
    return [node for routine in routines for node in routine.graph.nodes]


OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {}, None),
    "momentum": (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}, None),
    "adamw": (torch.optim.AdamW, {}, None),
    "clipped adam": (torch.optim.Adam, {"weight_decay": 0.1, "eps": 1e-3}, 0.5),
    "rmsprop": (torch.optim.RMSprop, {"centered": True}, None),
}


@pytest.mark.parametrize(
    ("name", "backend", "fusion"),
    [
        *((name, "direct", 2) for name in OPTIMIZERS),
        *(("sgd", "direct", 1), ("sgd", "inductor", 2), ("adamw", "inductor", 2)),
    ],
)
def test_optimizers_see_a_dense_gradient(name, backend, fusion):
    kind, settings, limit = OPTIMIZERS[name]
    torch.manual_seed(0)
    model, batches = Lookup(LOOKUPS["mean"]), [items(2) for _ in range(3)]
    exact = copy.deepcopy(model).double()
    optimizer = kind(exact.parameters(), lr=0.01, **settings)
    for x in batches:
        optimizer.zero_grad()
        (exact(x) / 2).backward()
        if limit:
            nn.utils.clip_grad_norm_(exact.parameters(), limit)
        optimizer.step()

    def ours(weights):
        if limit:
            return poptorch.optim.Adam(weights, lr=0.01, max_grad_norm=limit, **settings)
        return kind(weights, lr=0.01, **settings)

    def configure(options):
        options.Training.gradientAccumulation(2)
        options.Tremula.backend(backend).maxFusion(fusion)

    nodes = trained(model, ours, batches, configure)
    assert_within(model.table.detach(), exact.table.detach(), bound("row update"))
    assert not {spread_rows, torch.ops.aten.embedding_dense_backward.default} & {
        node.target for node in nodes
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda weights: poptorch.optim.LAMB(weights, 0.01),
        lambda weights: poptorch.optim.SGD(
            weights, 0.1, 0.9, use_combined_accum=False, max_grad_norm=0.5
        ),
    ],
)
def test_norms_and_loss_scaling_agree_with_the_dense_form(optimizer, dtype):
    torch.manual_seed(0)
    dense, batches = Lookup(LOOKUPS["mean"]).to(dtype), [items() for _ in range(3)]
    sparse = copy.deepcopy(dense)
    for model in (dense, sparse):

        def configure(options, kernels=model is sparse):
            options.Training.setAutomaticLossScaling(True)
            options.Tremula.kernels(kernels)

        nodes = trained(model, optimizer, batches, configure)
        assert (summed_rows in {node.target for node in nodes}) == (model is sparse)
    torch.testing.assert_close(sparse.table, dense.table)


def test_plain_sgd_touches_only_the_rows():
    def optimizer(weights):
        return poptorch.optim.SGD(weights, 0.1, max_grad_norm=1.0)

    nodes = trained(Lookup(LOOKUPS["bags"]), optimizer, [items()], lambda options: None)
    large = [node.target for node in nodes if new_bytes(node) >= HEIGHT * WIDTH * 4]
    assert large == [add_rows]
