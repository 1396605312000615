"""What the report says, against what can be counted from the model."""

import itertools
import types

import pytest
import torch
from torch import nn

import poptorch
from tests.test_report.support import Page, Pipeline, batch, pipeline_options, trainer_of
from tremula.report import _operators


def measured(model, folder, *inputs, calls=1):
    model.compile(*inputs)
    path = model.report(folder, calls)
    for _ in range(calls):
        model(*inputs)
    return Page(path)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    options = pipeline_options().setAvailableMemoryProportion({"IPU1": 0.5})
    options.Popart.set("enableOutlining", False).setEngineOptions({"opt.useAutoloader": "true"})
    location = poptorch.TensorLocationSettings().useOnChipStorage(False)
    options.TensorLocations.setOptimizerLocation(location)
    options.Tremula.backend("direct")
    trainer = trainer_of(Pipeline(), options)
    return measured(trainer, tmp_path_factory.mktemp("report"), *batch(), calls=2)


def test_the_plan_and_what_was_not_fused(page):
    expected = {"Back end": "direct", "Stages": "2", "Micro-batches a call": "8"}
    assert expected.items() <= page.facts.items()
    assert page.facts["One micro-batch"] == "float32[3, 6], int64[3]"
    assert set(page.column("fusion", 1).values()) == {"no"}
    reasons = page.column("fusion", 2)
    assert "pipeline needs" in reasons["Micro-batches"] and "turned off" in reasons["Stages"]


def test_every_run_is_counted(page):
    runs = {(row[0], row[1]): row[4] for row in page.rows("stages")}
    passes = [("Stage 0", "forward"), ("Stage 0", "backward"), ("Stage 1", "forward and backward")]
    assert [runs[key] for key in passes] == ["8"] * 3 and runs["Optimiser", "update"] == "2"
    shares = [float(row[-1].rstrip("%")) for row in page.rows("stages")]
    assert sum(shares) == pytest.approx(100, abs=1)


def test_memory_by_kind(page):
    sizes, weights = page.column("memory", 2), 4 * (7 * 16 + 2 * 16 + 17 * 4)
    assert sizes["Weights"] == sizes["Gradient accumulators"] == f"{weights} B"
    assert sizes["Optimiser state"] == f"{2 * weights / 1024:.1f} KiB"
    assert sizes["Buffers"] == f"{2 * 16 * 4 + 8} B"
    assert sizes["A call's inputs"] == f"{sum(x.nbytes for x in batch())} B"
    assert page.column("memory", 1)["Optimiser state"] == "off chip (mapped file)"


def test_recomputation_stashes_only_the_inputs_of_three_chunks(tmp_path):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4), nn.Tanh())
            self.second = poptorch.BeginBlock(nn.Linear(4, 4), ipu_id=1)

        def forward(self, x, labels):
            return nn.functional.cross_entropy(self.second(self.first(x)), labels)

    def stashed(recompute):
        options = pipeline_options()
        options.Popart.set("autoRecomputation", recompute)
        sizes = measured(trainer_of(Two(), options), tmp_path, *batch(), calls=0).column(
            "memory", 2
        )
        return sizes.get("Stashed activations, at most")

    # Both tanh results, of three rows each. The model's input is in memory anyway.
    assert (stashed(0), stashed(1)) == (f"{3 * 3 * (8 + 4) * 4} B", None)


def test_only_the_hints_that_were_given_are_listed(page, tmp_path):
    assert page.column("hints", 1) == {
        "enableOutlining": "False",
        "setAvailableMemoryProportion": "{1: 0.5}",
        "set_available_memory": "0.25",
        "opt.useAutoloader": "true",
    }
    assert "support.py:" in page.column("hints", 2)["set_available_memory"]
    plain = measured(poptorch.inferenceModel(nn.Tanh()), tmp_path, torch.ones(2))
    assert plain.rows("hints") == []


def test_the_trace_follows_the_schedule(page):
    first, second = page.slices("Calls")
    assert page.trace["otherData"]["version"] == 1 and first["ts"] + first["dur"] <= second["ts"]
    runs = sorted(page.slices("Stage 0") + page.slices("Stage 1"), key=lambda e: e["ts"])
    assert (
        len(runs) == 2 * 3 * 8 and runs[-1]["ts"] + runs[-1]["dur"] < second["ts"] + second["dur"]
    )
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(runs))
    order = " ".join(f"{e['name'][0]}{e['args']['number']}" for e in page.slices("Stage 0")[:8])
    assert order == "f0 f1 f2 b0 f3 b1 b2 b3"


def test_time_goes_to_the_operator_that_took_it(tmp_path, monkeypatch):
    """On a clock that only tanh moves, by a second, and other work, by a microsecond."""
    now, call = [0.0], _operators.call

    def slow_tanh(node, *arguments):
        now[0] += node.target is torch.ops.aten.tanh.default
        return call(node, *arguments)

    def read():
        now[0] += 1e-6
        return now[0]

    monkeypatch.setattr(_operators, "call", slow_tanh)
    monkeypatch.setattr(_operators, "time", types.SimpleNamespace(perf_counter=read))
    page = measured(trainer_of(Pipeline(), pipeline_options()), tmp_path, *batch())
    name, operands, *figures = page.rows("operators")[0]
    assert (name, *figures) == ("tanh", "8", "8.00 s", "100.0%") and "3, 16]" in operands
    assert page.slices("Calls")[0]["dur"] < 1000  # Replays are not part of the call.


@pytest.mark.parametrize("backend", ["direct", "inductor"])
def test_measuring_changes_no_bit(backend, tmp_path):
    class Small(nn.Linear):
        def forward(self, x, labels):
            return nn.functional.cross_entropy(super().forward(x).tanh(), labels)

    results = []
    for calls in (0, 2):
        torch.manual_seed(0)
        model, options = Pipeline() if backend == "direct" else Small(6, 4), pipeline_options()
        options.Tremula.backend(backend)
        trainer = trainer_of(model, options)
        losses = [trainer(*batch())]
        path = trainer.report(tmp_path, calls)
        losses += [trainer(*batch()) for _ in range(3)]
        results.append((losses, dict(model.state_dict())))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    page = Page(path)
    assert (page.facts["Back end"], len(page.slices("Calls"))) == (backend, 2)
    assert page.rows("operators")


def test_the_host_is_not_called_twice(tmp_path):
    seen = []

    class CallsBack(nn.Module):
        def forward(self, x):
            return poptorch.CPU(lambda y: seen.append(y) or y + 1, "note")(x * 2) * 3

    model = poptorch.inferenceModel(CallsBack())
    model.compile(torch.ones(2))
    path = model.report(tmp_path)
    seen.clear()
    assert model(torch.ones(2)).tolist() == [9, 9] and len(seen) == 1
    assert "no time: tremula.host_call" in path.read_text()


def test_a_replay_that_fails_is_reported_and_the_call_goes_on(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(_operators, "call", fail)
    page = measured(poptorch.inferenceModel(nn.Tanh()), tmp_path, torch.ones(2))
    assert "left out (MemoryError: no room)" in page.text and page.slices("Stage 0")
