"""A seeded slice of the sweep. ``TREMULA_SWEEP_SEED`` chooses another."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import poptorch
from tests.test_sweep.sweep import OPERATORS, cases_of, outcomes, sweep

SEED = int(os.environ.get("TREMULA_SWEEP_SEED", "0"))
DRAWN = random.Random(SEED).sample(sorted(OPERATORS), 24)
# Each of these looks at its whole micro-batch, which fusion must not join to the next.
WHOLE_BATCH = [
    f"nn.functional.{name}"
    for name in (
        *("embedding", "embedding_bag", "batch_norm", "instance_norm", "ctc_loss", "kl_div"),
        *("nll_loss", "cross_entropy", "multi_margin_loss", "pdist"),
    )
]
ONCE_WRONG = ["as_strided_scatter", "native_batch_norm"]


def assert_none_is_wrong(ends):
    assert [(str(case), why) for case, (end, why) in ends if end in ("wrong", "error")] == []


@pytest.mark.parametrize("name", [*DRAWN, *WHOLE_BATCH, *ONCE_WRONG])
def test_an_operator_means_what_it_does_in_eager_pytorch(name):
    assert_none_is_wrong(sweep([name], samples=2 if name in DRAWN else 5, seed=SEED))


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize(
    "loss", ["huber_loss", "smooth_l1_loss", "soft_margin_loss", "mse_loss", "binary_cross_entropy"]
)
def test_a_loss_between_a_weight_and_a_micro_batch(loss, shared, capfd):
    cases = cases_of(f"nn.functional.{loss}", torch.float32, 4, 0)
    cases = [
        replace(c, shared={shared}) for c in cases if c.lanes[0][0].shape == c.lanes[0][1].shape
    ]
    capfd.readouterr()
    assert {end for end, _ in outcomes(cases, "direct")} == {"right"}
    assert "resized" not in capfd.readouterr().err


def test_operators_under_inductor():
    """A quantile gathers and scatters with one index, which needs one of our patches."""
    ends = list(sweep([*DRAWN[:5], "quantile"], "inductor", samples=1, seed=SEED))
    assert ends
    assert_none_is_wrong(ends)


def test_an_update_that_waits_inside_a_fused_loop():
    """Distances between weights need another of our patches."""
    cases = cases_of("nn.functional.triplet_margin_with_distance_loss", torch.float32, 3, 0)
    swapped = [c for c in cases if "'swap': True, 'distance_function': Pair" in str(c)]
    assert outcomes(swapped[:1], "inductor") == [("right", "")]


def test_as_strided_scatter_has_the_gradient_of_its_formula():
    """Eager PyTorch gives the base the gradient of the very elements that were overwritten."""
    factors = np.arange(25.0, dtype=np.float32).reshape(5, 5)
    base_gradient = factors.copy()
    view = np.lib.stride_tricks.as_strided(base_gradient, (2, 2), (4, 20))
    part_gradient, view[...] = view.copy(), 0

    class Scatter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.part = (torch.nn.Parameter(torch.zeros(n, n)) for n in (5, 2))

        def forward(self, x):
            scattered = torch.as_strided_scatter(self.base, self.part, (2, 2), (1, 5), 0)
            return poptorch.identity_loss(scattered * x, "sum")

    model = Scatter()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    poptorch.trainingModel(model, optimizer=optimizer)(torch.from_numpy(factors))
    np.testing.assert_array_equal(-model.base.detach(), base_gradient)
    np.testing.assert_array_equal(-model.part.detach(), part_gradient)
