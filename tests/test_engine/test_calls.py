"""Repeated layers are traced once and run one routine, and train as in the plain loop."""

import pytest

from tests.test_engine.plans import draw_case
from tremula.transforms import outline
from tremula.transforms.repeats import Worth


@pytest.fixture(autouse=True)
def _share_the_smallest_repeats(monkeypatch):
    monkeypatch.setattr(outline, "WORTH", Worth(2, 2))


@pytest.mark.parametrize("seed", range(100, 120))
def test_random_plan(seed):
    model, run, options = draw_case(seed)
    run.check(model, options, tolerance=1e-4)
