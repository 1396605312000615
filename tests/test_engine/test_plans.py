"""Whatever the plan, the weights are those of the plain loop."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_engine.plans import draw_case
from tests.test_engine.replicated import check_collectives, check_weight_groups


@pytest.mark.parametrize("seed", range(40))
def test_random_plan(seed):
    model, run, options = draw_case(seed)
    run.check(model, options, tolerance=1e-4)


@pytest.mark.parametrize("seed", [3, 8])
def test_random_plan_compiled(seed):
    model, run, options = draw_case(seed, backend="inductor")
    assert run.check(model, options, tolerance=1e-4).backend == "inductor"


def test_collectives():
    check_collectives()


def test_weight_groups():
    check_weight_groups()


def test_two_processes():
    """Random plans again, and the other checks in ``replicated``."""
    launch = [sys.executable, "-m", "tremula.poprun", "--num-instances=2", sys.executable]
    job = subprocess.run(
        [*launch, "-m", "tests.test_engine.replicated"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert job.stdout.count("all checks passed") == 2, job.stdout + job.stderr
