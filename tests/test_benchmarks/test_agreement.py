"""The benchmark's check passes a right side, and catches a slightly wrong one."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import agreement, models
from benchmarks.sides.side import sketch
from benchmarks.workload import Workload


class Faulty(nn.Module):
    """The identity, but for a fault in the last column of one pass."""

    def __init__(self, forward=1.0, backward=1.0):
        super().__init__()
        self.scales = forward, backward

    def forward(self, x):
        forward, backward = (torch.tensor([1.0] * (x.shape[-1] - 1) + [s]) for s in self.scales)
        return x * backward + (x * (forward - backward)).detach()


def network(**fault):
    first = nn.Conv2d(3, 8, 3, bias=False), Faulty(**fault), nn.BatchNorm2d(8), nn.ReLU()
    last = nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(8 * 7 * 7, 10)
    return models.Classifier(nn.Sequential(*first, *last))


WORKLOAD = Workload("A small CNN", network, (3, 16, 16), 4, kinks=True, dropout=True)


def errors(workload, side, **fault):
    return [
        agreement.check(
            form,
            agreement.first_result(
                replace(form, build=functools.partial(network, **fault)), side, "cpu"
            ),
            agreement.reference(form, "cpu"),
        )
        for form in agreement.variants(workload).values()
    ]


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adamw", "lamb"])
def test_tremula_agrees_with_float64(optimizer, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    found = errors(replace(WORKLOAD, optimizer=optimizer), "Tremula")
    assert len(found) == 2 and max(found) < 1e-4


@pytest.mark.parametrize("fault", [{"forward": 1.01}, {"backward": 1.01}, {"backward": np.nan}])
def test_an_error_of_one_per_cent_in_one_column_is_caught(fault):
    with pytest.raises(agreement.Disagreement, match="too far from the reference"):
        errors(WORKLOAD, "eager", **fault)


@pytest.mark.parametrize("size", [1, 1021, 1022, 300_001])
def test_a_sketch_keeps_distances_and_misses_no_element(size):
    x, y = torch.randn(2, size)
    distance = np.linalg.norm(sketch(x) - sketch(y))
    assert distance == pytest.approx((x - y).norm().item(), rel=0.1)
    for place in (0, size // 2, size - 1):
        moved = x.index_add(0, torch.tensor(place), torch.ones(1))
        assert np.linalg.norm(sketch(moved) - sketch(x)) == pytest.approx(1, rel=1e-5)


def test_a_kept_reference_serves_only_its_own_form(tmp_path):
    first, second = agreement.variants(WORKLOAD).values()
    made = agreement.reference(first, "cpu", tmp_path)
    np.testing.assert_equal(agreement.kept(first, "cpu", tmp_path).exact, made.exact)
    assert agreement.kept(second, "cpu", tmp_path) is None
