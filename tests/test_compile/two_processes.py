"""Each of two processes trains on half of a batch, and compares with the plain loop."""

import copy

import torch

import tremula
from tests.test_compile.plain import TOLERANCES, batch, everything, plain
from tremula.runtime import launch

index = launch.current().index


def make(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(3, 3000), torch.nn.Tanh(), torch.nn.Linear(3000, 2)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    return model, optimizer, lambda x, y: (model(x) - y).square().mean()


def halves(number, sizes):
    return [batch(2 * number + half, rows) for half, rows in enumerate(sizes)]


for shard in (False, True):
    model, optimizer, loss_fn = make(seed=index)
    step = tremula.compile(loss_fn, optimizer, 1, 0.5, replicas=2, shard=shard, strict=True)
    twin, twins_optimizer, twins_loss = make(seed=0)
    oracle = plain(lambda a, b, f=twins_loss: (f(*a) + f(*b)) / 2, twins_optimizer, 1, 0.5)
    for number, sizes in enumerate([(4, 4), (4, 4), (4, 3), (4, 4), (2, 2), (4, 4), (4, 4)]):
        step(*halves(number, sizes)[index])
        oracle(*halves(number, sizes))
        if number == 0 and index == 0:
            torch.testing.assert_close(
                everything(model, optimizer), everything(twin, twins_optimizer), **TOLERANCES
            )
        if number == 4:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert optimizer.state[model[0].weight]["exp_avg"].numel() == (4500 if shard else 9000)
    expected = everything(twin, twins_optimizer)
    torch.testing.assert_close(everything(model, optimizer), expected, **TOLERANCES)
print("equal")
