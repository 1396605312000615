"""``tremula.compile`` on a model that is on a GPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tremula


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("mixed", "tolerance"), [(False, 1e-4), (True, 3e-2)])
def test_a_loop_trains_as_it_does_eagerly(device, mixed, tolerance):
    ours = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 5000)).to(device)
    theirs = copy.deepcopy(ours)
    optimizer, plain = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (ours, theirs))

    def loss_of(model, x, labels):
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            return F.cross_entropy(model(x + torch.ones(8, device=device)), labels)

    step = tremula.compile(lambda *batch: loss_of(ours, *batch), optimizer, strict=True)
    for _ in range(4):
        batch = torch.randn(64, 8, device=device), torch.randint(5000, (64,), device=device)
        (loss := loss_of(theirs, *batch)).backward()
        plain.step()
        plain.zero_grad()
        torch.testing.assert_close(step(*batch), loss, atol=tolerance, rtol=0)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=tolerance, rtol=0)
