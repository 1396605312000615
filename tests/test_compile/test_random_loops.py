"""Random models and optimisers, with random things done between steps, against the plain loop."""

import copy
import io
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from tests.test_compile.plain import both_ways, everything, plain

WIDTH, CLASSES = 6, 3


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Linear(WIDTH, WIDTH), 0.5

    def forward(self, x):
        return x + self.gain * self.inner(x).tanh() * (1 if self.training else 2)


class Convolution(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, (1, 3), padding=(0, 1))

    def forward(self, x):
        return super().forward(x.view(-1, 2, 1, 3)).flatten(1)


class Centring(nn.Module):
    """Assigns a new tensor to its buffer, and reads it in the next micro-batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


class Twice(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(super().forward(x).tanh())


LAYERS = [
    *(Residual, Residual, Convolution, Centring, Twice, nn.GELU),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH, eps=0.1),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
]


class Model(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.table = nn.Embedding(10, WIDTH)
        self.layers = nn.Sequential(*(draw.choice(LAYERS)() for _ in range(draw.randint(1, 3))))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, CLASSES) for _ in range(2))
        self.task, self.temperature = 0, 1.0

    def forward(self, x, tokens):
        return self.heads[self.task](self.layers(x + self.table(tokens))) / self.temperature


class Averaging(optim.Optimizer):
    """A user's own, with a Python number in its state."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for x in (x for x in group["params"] if x.grad is not None):
                state = self.state[x]
                state["count"] = state.get("count", 0) + 1
                state["total"] = state.get("total", 0) + x.grad
                x.sub_(state["total"] * group["lr"] / state["count"])


def draw_optimizer(draw, weights):
    def coin():
        return draw.random() < 0.5

    # A large eps keeps the rounding errors of vanishing gradients from becoming whole steps.
    common = {"lr": 0.02, "weight_decay": draw.choice([0, 0.1]), "maximize": draw.random() < 0.2}
    adaptive = common | {"eps": 1e-2}
    return draw.choice(
        [
            lambda: optim.SGD(weights, **common),
            lambda: optim.SGD(weights, momentum=0.9, nesterov=coin(), **common),
            lambda: optim.SGD(weights, momentum=0.9, dampening=0.3, **common),
            lambda: optim.Adam(weights, amsgrad=coin(), **adaptive),
            lambda: optim.AdamW(weights, foreach=coin(), **adaptive),
            lambda: optim.AdamW(weights, fused=True, **adaptive),
            lambda: optim.RAdam(weights, decoupled_weight_decay=coin(), **adaptive),
            lambda: optim.Adamax(weights, **adaptive),
            lambda: optim.RMSprop(weights, centered=coin(), momentum=coin() / 2, **adaptive),
            lambda: optim.Adagrad(weights, lr_decay=0.1, **adaptive),
            lambda: optim.Adadelta(weights, **adaptive),
            lambda: optim.NAdam(weights, **adaptive),
            lambda: Averaging(weights, lr=0.02),
            lambda: optim.SGD(
                [{"params": weights[:1], "lr": 0.1}, {"params": weights[1:]}], **common
            ),
        ]
    )()


class Loop:
    """Each method whose name starts with ``do`` is something that users do between steps."""

    has_grown = False

    def __init__(self, seed, compile):
        self.draw = draw = random.Random(seed)
        self.model = model = Model(draw)
        self.optimizer = draw_optimizer(
            draw, [*model.layers.parameters(), *model.heads.parameters()]
        )
        self.scheduler = optim.lr_scheduler.OneCycleLR(
            self.optimizer,
            0.05,
            total_steps=40,
            cycle_momentum=bool({"betas", "momentum"} & self.optimizer.defaults.keys()),
        )
        self.smoothing, self.rows, self.hooks, self.saved = {"share": 0.0}, 12, [], None

        def loss_fn(x, tokens, labels, weight):
            logits, share = model(x, tokens), self.smoothing["share"]
            return weight * F.cross_entropy(logits, labels) - share * logits.log_softmax(1).mean()

        settings = {"accumulation": draw.choice([1, 2, 3]), "clip_norm": draw.choice([None, 0.5])}
        self.step = compile(loss_fn, self.optimizer, **settings)
        self.eager_step = plain(loss_fn, self.optimizer, **settings)

    def batch(self):
        data = torch.Generator().manual_seed(self.draw.getrandbits(30))
        tokens, labels = (torch.randint(n, (self.rows,), generator=data) for n in (10, CLASSES))
        return torch.randn(self.rows, WIDTH, generator=data), tokens, labels, self.draw.random()

    def do_schedule(self):
        if not self.has_grown:
            self.scheduler.step()

    def do_set_decay(self):
        self.optimizer.param_groups[0]["weight_decay"] = self.draw.choice([0, 0.05, 0.2])

    def do_edit_a_weight(self):
        self.draw.choice([*self.model.parameters()]).data.mul_(0.9)

    def do_give_a_weight_new_memory(self):
        weight = self.draw.choice([*self.model.parameters()])
        weight.data = weight.data + 0.01

    def do_freeze_or_thaw(self):
        weight = self.draw.choice([self.model.table.weight, *self.model.layers.parameters()])
        weight.requires_grad_(not weight.requires_grad)

    def do_add_a_group(self):
        if not self.has_grown:
            self.has_grown = True
            self.optimizer.add_param_group({"params": self.model.table.parameters(), "lr": 0.03})

    def do_switch_mode(self):
        self.model.train(not self.model.training)

    def do_switch_task(self):
        self.model.task = 1 - self.model.task

    def do_change_numbers(self):
        self.model.temperature, self.smoothing["share"] = 1 + self.draw.random(), self.draw.random()

    def do_replace_a_layer(self):
        self.model.layers[-1] = Residual()

    def do_add_or_remove_a_hook(self):
        if self.hooks:
            self.hooks.pop().remove()
        elif self.draw.random() < 0.5:
            self.hooks.append(self.model.layers.register_forward_hook(lambda *a: a[-1] * 0.5))
        else:
            self.hooks.append(self.model.heads[0].bias.register_hook(lambda g: g.clamp(max=0.01)))

    def do_change_the_batch_size(self):
        self.rows = self.draw.choice([6, 7, 12])

    def do_step_eagerly(self):
        self.eager_step(*self.batch())

    def do_forget_the_state(self):
        if not isinstance(self.optimizer, optim.Adagrad):
            self.optimizer.state.clear()

    def do_save_or_load(self):
        now = self.model.heads.state_dict(), self.optimizer.state_dict()
        if self.saved is None or self.has_grown:
            torch.save(now, file := io.BytesIO())
            self.saved = file.getvalue()
        heads, optimizer = torch.load(io.BytesIO(self.saved))
        self.model.heads.load_state_dict(heads)
        self.optimizer.load_state_dict(optimizer)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TREMULA_TEST_LOOPS", 24))))
def test_a_random_loop_equals_the_plain_one(seed):
    def script(compile):
        loop, history = Loop(seed, compile), []
        deeds = loop.draw.sample([name for name in dir(loop) if name.startswith("do_")], 4)
        for _ in range(8):
            loss = loop.step(*loop.batch())
            history.append(copy.deepcopy((loss, everything(loop.model, loop.optimizer))))
            getattr(loop, loop.draw.choice(deeds))()
        return history

    both_ways(script)
