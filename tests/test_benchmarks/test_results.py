"""A race's results are written as they come, and outlive a side that fails."""

import json
from dataclasses import replace

from benchmarks import output
from benchmarks.processes import MB
from benchmarks.speed import Measurement, Race, Settings
from benchmarks.workloads import WORKLOADS


def test_a_failing_side_loses_nothing_else(tmp_path):
    # JAX has no model of this family.
    workload = replace(WORKLOADS["mlp"], iterations=2, kinks=False, family="unknown")
    race = Race("mlp", workload, Settings(tmp_path / "caches", reuse=True, rounds=2))
    report = output.Report("cpu", tmp_path)
    report.add_race("mlp", race.run(["Tremula", "JAX"]))

    ours, failed = json.loads((tmp_path / "results.json").read_text())["races"]["mlp"]
    assert len(ours["seconds"]) == 2 and ours["errors"]["as timed"] < 1e-5
    assert 0 < ours["floor_bytes"] <= ours["peak_bytes"] and ours["cold"] is None
    assert "unknown" in failed["failure"] and report.failed == ["mlp (JAX)"]
    assert "JAX failed" in (tmp_path / "results.md").read_text()


def test_the_summary_leads_with_real_sizes_and_leaves_out_wrong_results():
    def side(name, seconds, failure=None):
        sizes = {"peak_bytes": 100 * seconds * MB, "floor_bytes": 50 * MB}
        return Measurement(name, seconds=[seconds], failure=failure, **sizes)

    races = {
        "mlp": [side("Tremula, compiled", 1), side("eager", 5), side("JAX", 2, "It is wrong.")],
        "lstm": [side("Tremula", 2), side("eager", 4), side("torch.compile", 3)],
        "llama": [side("Tremula", 1, "It is wrong."), side("eager", 2)],
    }
    lstm, mlp = output.summary(races).splitlines()[4:]
    assert lstm.endswith("| 2.00x | 1.50x | **1.50x** (torch.compile) | 200 / 300 | 150 / 250 |")
    assert "**5.00x** (eager)" in mlp
