"""Whatever the plan, the weights are those of the plain loop."""

import pytest

from tests.test_engine.plans import draw_case


@pytest.mark.parametrize("seed", range(40))
def test_random_plan(seed):
    model, run, options = draw_case(seed)
    run.check(model, options, tolerance=1e-4)
