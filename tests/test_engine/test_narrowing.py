import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_kernels.support import check_training
from tremula.transforms import narrow

SIZE = 6
"""Of every axis, so that any mistake between two of them gives numbers, not an error."""


@pytest.fixture(autouse=True)
def every_product_is_large(monkeypatch):
    monkeypatch.setattr(narrow, "_LEAST_PRODUCT", 0)


def attend(m, x, **options):
    heads = m.layer(x).unflatten(-1, (2, 3)).transpose(1, 2)
    found = F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), **options)
    return found.transpose(1, 2).flatten(2)


STEPS = [
    lambda m, x: m.layer(x).tanh(),
    lambda m, x: x + m.layer(x),
    lambda m, x: x * x.sigmoid() + m.table,
    lambda m, x: x + m.table[:, None] + m.table[:1].expand(SIZE, SIZE, SIZE),
    lambda m, x: F.layer_norm(x, [SIZE]),
    lambda m, x: F.layer_norm(x, [SIZE, SIZE]),
    lambda m, x: x * (x.square().mean(-1, keepdim=True) + 1).rsqrt(),
    lambda m, x: x - x.mean(1, keepdim=True) * 0.5,
    lambda m, x: x + x.sum(0),
    lambda m, x: x.softmax(1) + x,
    lambda m, x: x.log_softmax(2),
    lambda m, x: x.transpose(0, 1),
    lambda m, x: x.permute(2, 0, 1),
    lambda m, x: (x.reshape(4, 9, SIZE) + m.table[0]).view(x.shape),
    lambda m, x: x @ x.tanh() / SIZE,
    lambda m, x: torch.addmm(x.flatten(0, 1), x.flatten(0, 1), m.table).view(x.shape),
    lambda m, x: x + x[:, :1],
    lambda m, x: x + x.max(2, keepdim=True).values,
    lambda m, x: x.where(m.table > 0, 0.5),
    lambda m, x: attend(m, x),
    lambda m, x: attend(m, x, is_causal=True),
    lambda m, x: attend(m, x, attn_mask=m.table.detach()),
    lambda m, x: attend(m, x, attn_mask=m.table),
]
READS = [
    lambda x: x[:, 0],
    lambda x: x[:, -1],
    lambda x: x[2],
    lambda x: x[:, 1:3],
    lambda x: x[:, -2:][1],
    lambda x: x[:, 0] + x[:, 1],
    lambda x: x[:, 0] * x[:, :1],
    lambda x: x[:, ::3],
]


class Chain(nn.Module):
    def __init__(self, steps, read):
        super().__init__()
        self.layer, self.table = nn.Linear(SIZE, SIZE), nn.Parameter(torch.randn(SIZE, SIZE))
        self.steps, self.read = steps, read

    def forward(self, x):
        for step in self.steps:
            x = step(self, x)
        x = self.read(self.layer(x))
        return poptorch.identity_loss(x.square().flatten() * torch.arange(x.numel()), "mean")


@pytest.mark.parametrize("seed", range(3 * len(STEPS)))
def test_any_chain_of_operators(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    steps = [*draw.choices(STEPS, k=2), STEPS[seed % len(STEPS)]]
    accumulation = draw.choice([1, 2])
    x = torch.randn(accumulation * SIZE, SIZE, SIZE)
    check_training(Chain(steps, draw.choice(READS)), [x], [], accumulation)


class FirstToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 20, dropout=0.2, batch_first=True)

    def forward(self, x):
        return poptorch.identity_loss(self.layer(x)[:, 0].sin(), "sum")


def test_one_token_reaches_the_last_layer_and_keeps_its_random_numbers():
    torch.manual_seed(0)
    models, x = [FirstToken()], torch.randn(3, 7, 8)
    models.append(copy.deepcopy(models[0]))
    for model, narrows in zip(models, (True, False), strict=True):
        options = poptorch.Options().randomSeed(1)
        options.Tremula.backend("direct").kernels(narrows)
        trainer = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 1))
        trainer(x)
        step = str(trainer._executable.transformed.routines[0].graph)
        assert ("[3, 20]" in step, "[21, 20]" in step) == (narrows, not narrows)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
