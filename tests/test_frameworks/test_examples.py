"""The examples run, as the benchmark runs them."""

import sys

import pytest

from benchmarks.frameworks import SCRIPTS, Job


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "error::tremula.EagerWarning")
@pytest.mark.parametrize("script", SCRIPTS.values())
def test_an_example_trains_as_it_does_without_tremula(script, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "common", raising=False)
    (_, expected), (_, actual) = (Job().run(script, side, 3, (16, 1)) for side in (False, True))
    assert actual == pytest.approx(expected, rel=1e-4) and actual < 5.55
