"""Weights with a value for each group of replicas, in one process or in each of several."""

import random
from dataclasses import dataclass

import torch
from torch import nn

import poptorch
from tests.test_engine.oracle import OPTIMIZERS
from tests.test_engine.plans import own_share, process_options
from tremula import collectives

WIDTH, HIDDEN, BATCH = 5, 7, 2


def groups_of(replicas, size, stride):
    """The members of each group, by its number."""
    return torch.arange(replicas).view(-1, size, stride).transpose(1, 2).reshape(-1, size).tolist()


@dataclass
class Case:
    replicas: int
    sharing: int
    """How many replicas share each value of the split weights."""
    orthogonal: bool = False
    talking: tuple[int, int] = (1, 1)
    """The size and the stride of the groups that add their results up."""
    optimizer: str = "adamw-clipped"
    accumulation: int = 1
    sharded: tuple[str, ...] = ()
    backend: str = "direct"

    @classmethod
    def draw(cls, seed, replicas):
        draw = random.Random(seed)
        divisors = [n for n in range(1, replicas + 1) if replicas % n == 0]
        size = draw.choice(divisors[1:])
        return cls(
            replicas,
            draw.choice(divisors[:-1]),
            draw.random() < 0.5,
            (size, draw.choice([n for n in divisors if replicas % (n * size) == 0])),
            draw.choice(["lamb", "adamw-clipped", "sgd-clipped"]),
            draw.choice([1, 2]),
            tuple(kind for kind in ("Weight", "Optimizer", "Accumulator") if draw.random() < 0.4),
        )

    @property
    def count(self):
        return self.replicas // self.sharing

    def trainer(self, model, processes=1, index=0):
        options = process_options(self.replicas // processes, processes, index)
        options.outputMode(poptorch.OutputMode.All).Training.gradientAccumulation(self.accumulation)
        options.autoRoundNumIPUs(True).Tremula.backend(self.backend).maxFusion(1)
        for kind in self.sharded:
            location = poptorch.TensorLocationSettings().useReplicatedTensorSharding(True)
            location.minElementsForReplicatedTensorSharding(1)
            getattr(options.TensorLocations, f"set{kind}Location")(location)
        trainer = poptorch.trainingModel(model, options, OPTIMIZERS[self.optimizer].build(model))
        kind = getattr(poptorch.CommGroupType, "Orthogonal" if self.orthogonal else "Consecutive")
        for weight in (trainer.up, trainer.down):
            weight.replicaGrouping(kind, self.sharing, poptorch.VariableRetrievalMode.OnePerGroup)
        return trainer


class Split(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.up = nn.Parameter(torch.randn(case.count, WIDTH, HIDDEN) / 2)
        self.down = nn.Parameter(torch.randn(case.count, HIDDEN, WIDTH) / 2)
        self.bias = nn.Parameter(torch.randn(WIDTH))
        self.talking = case.talking

    def forward(self, x):
        own = (x @ self.up).tanh() @ self.down
        last = collectives.all_gather(own, *self.talking)[-1]
        y = collectives.all_reduce(own, *self.talking) + last + self.bias
        return y, poptorch.identity_loss(y.square(), "mean")


class Plain:
    """Every replica in turn. Each group's value is a weight of its own."""

    def __init__(self, case, model):
        self.case = case
        self.load(model)
        self.states = [{} for _ in self.weights]

    def load(self, model):
        rows = (*model.up.data, *model.down.data, model.bias.data)
        self.weights = [x.clone().requires_grad_() for x in rows]

    def state_dict(self):
        up, down = torch.stack(self.weights[: self.case.count]), self.weights[self.case.count : -1]
        return {"up": up, "down": torch.stack(down), "bias": self.weights[-1]}

    def step(self, x):
        case, (up, down, bias) = self.case, self.state_dict().values()
        x = x.view(case.accumulation, case.replicas, BATCH, WIDTH)
        own, y = [None] * case.replicas, [None] * case.replicas
        sharers = groups_of(case.replicas, case.sharing, case.count if case.orthogonal else 1)
        for group, members in enumerate(sharers):
            for r in members:
                own[r] = (x[:, r] @ up[group]).tanh() @ down[group]
        for members in groups_of(case.replicas, *case.talking):
            for r in members:
                y[r] = sum(own[member] for member in members) + own[members[-1]] + bias
        y = torch.stack(y, 1)
        gradients = torch.autograd.grad(y.square().mean(), self.weights)
        with torch.no_grad():
            OPTIMIZERS[case.optimizer].update(self.weights, gradients, self.states)
        return y.detach().view(-1, WIDTH)


def assert_close(actual, expected):
    """torch.testing takes seconds to load in each process."""
    if isinstance(expected, dict):
        actual, expected = (
            torch.cat([x[k].flatten() for k in expected]) for x in (actual, expected)
        )
    assert actual.shape == expected.shape
    assert torch.allclose(actual, expected, atol=1e-4, rtol=1e-3), (actual, expected)


def start(case, processes=1, index=0):
    """The model, its trainer, the plain loop, and a function that takes one step with both."""
    torch.manual_seed(0)
    model = Split(case)
    plain, trainer = Plain(case, model), case.trainer(model, processes, index)

    def step():
        x = torch.randn(case.accumulation * case.replicas * BATCH, WIDTH)
        own_x, own_y = own_share([x, plain.step(x)], case.accumulation, processes, index)
        assert_close(trainer(own_x)[0], own_y)

    return model, trainer, plain, step


def check(case, processes=1, index=0):
    """Train, read the weights, write others, and train on."""
    model, trainer, plain, step = start(case, processes, index)
    step()
    assert_close(model.state_dict(), plain.state_dict())
    model.up.data.mul_(torch.rand(case.count, 1, 1))
    trainer.copyWeightsToDevice()
    plain.load(model)
    step()
    assert_close(model.state_dict(), plain.state_dict())
    summary = trainer.summary()
    trainer.destroy()
    return summary
