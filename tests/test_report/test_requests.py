"""The ways of asking for a report, and of asking wrongly."""

import gc
import json
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import popart
import poptorch
from tests.test_distributed.support import POPRUN, run
from tests.test_report.support import Page, Pipeline, batch, pipeline_options, trainer_of

X = torch.ones(2)


@pytest.fixture
def engine_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def set_to(**options):
        text = json.dumps({f"autoReport.{name}": value for name, value in options.items()})
        monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", text)

    return set_to


def calls_in(path):
    return len(Page(path / "report.html").slices("Calls"))


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"all": "true"}, 2),
        ({"all": True, "executionProfileProgramRunCount": "3"}, 3),
        ({"all": "true", "outputExecutionProfile": "false"}, 0),
        ({"outputGraphProfile": "true"}, 0),
        ({"all": "false", "directory": "."}, None),
    ],
)
def test_the_variable(engine_options, tmp_path, options, calls):
    engine_options(**options)
    model = poptorch.inferenceModel(nn.Tanh())
    for _ in range(4):
        model(X)
    assert (calls_in(tmp_path / "inference") if list(tmp_path.iterdir()) else None) == calls


def test_each_model_has_its_own_folder_and_the_variable_chooses_where(engine_options, tmp_path):
    engine_options(directory="chosen")
    for name in ("a", "a", "../b"):
        options = poptorch.Options().enableProfiling("overridden").modelName(name)
        poptorch.inferenceModel(nn.Tanh(), options)(X)
    folders = {str(page.parent.relative_to(tmp_path)) for page in tmp_path.rglob("report.html")}
    assert folders == {"chosen/a", "chosen/a-2", "chosen/_._b"}


def test_instances_each_report_their_shard(engine_options, tmp_path):
    engine_options(all="true")
    program = Path(__file__).parents[2] / "examples/scaling/sharded_state.py"
    job = run(*POPRUN, "--num-instances=2", "--num-replicas=2", sys.executable, program)
    assert job.status == 0, job.err
    for instance in (0, 1):
        page = Page(tmp_path / f"training/instance-{instance}/report.html")
        assert "this process's shard" in page.text and "all_gather" in page.text
        assert len(page.slices("Calls")) == 2 and "left out" not in page.text


def test_an_offline_model_has_a_page_without_times(tmp_path):
    options = pipeline_options().useOfflineIpuTarget().enableProfiling(str(tmp_path))
    trainer_of(Pipeline(), options).compile(*batch())
    page = Page(tmp_path / "training/report.html")
    assert "As scheduled" in page.text and page.rows("memory") and not page.rows("stages")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{autoReport.all:true}", "POPLAR_ENGINE_OPTIONS must be a JSON object"),
        ("[]", "POPLAR_ENGINE_OPTIONS must be a JSON object"),
        ('{"autoReport.all": "yes please"}', '"true" or "false"'),
        ('{"autoReport.all": "true", "autoReport.executionProfileProgramRunCount": -1}', "whole"),
        ('{"autoReport.all": "true", "autoReport.directory": null}', "must be a path"),
        ('{"autoReport.all": "true", "autoReport.directory": "file"}', "cannot be written"),
    ],
)
def test_bad_options_are_named_and_hold_no_ipu(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", text)
    model = poptorch.inferenceModel(nn.Tanh(), poptorch.Options().useIpuId(5))
    with pytest.raises(poptorch.Error, match=message):
        model(X)
    monkeypatch.delenv("POPLAR_ENGINE_OPTIONS")
    torch.testing.assert_close(model(X), X.tanh())


def test_a_refused_call_is_not_measured_and_a_lost_folder_only_warns(tmp_path):
    trainer, (x, labels) = trainer_of(Pipeline(), pipeline_options()), batch()
    with pytest.raises(poptorch.Error, match="not been compiled"):
        trainer.report(tmp_path)
    trainer(x, labels)
    with pytest.raises(poptorch.Error, match="0 or more"):
        trainer.report(tmp_path, calls=-1)
    folder = trainer.report(tmp_path / "report").parent
    with pytest.raises(poptorch.Error):
        trainer(x, labels + 9)
    trainer(x, labels)
    assert calls_in(folder) == 1
    shutil.rmtree(folder)
    folder.touch()
    with pytest.warns(UserWarning, match="report cannot be written"):
        assert trainer(x, labels).isfinite()


def test_a_pending_report_does_not_keep_the_model(tmp_path):
    model = poptorch.inferenceModel(nn.Tanh())
    model(X)
    model.report(tmp_path)
    model(X)
    executable = weakref.ref(model._executable)
    del model
    gc.collect()
    assert executable() is None


@pytest.mark.parametrize("callbacks", [False, True])
def test_a_popart_session(tmp_path, callbacks):
    builder, data = popart.Builder(), np.ones((2, 3), np.float32)
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 3]))
    weight = builder.addInitializedInputTensor(np.ones((3, 5), np.float32), "weight")
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.matmul([x, weight])], 1.0)
    options = popart.SessionOptions()
    options.enableOutlining = False
    options.engineOptions = {"autoReport.all": "true", "autoReport.directory": str(tmp_path)}
    flow, device = popart.DataFlow(2, [loss]), popart.DeviceManager().createCpuDevice()
    session = popart.TrainingSession(
        builder.getModelProto(), flow, loss, popart.ConstSGD(0.1), device, userOptions=options
    )
    session.prepareDevice()
    session.weightsFromHost()
    io = popart.PyStepIO({x: np.stack([data, data])}, session.initAnchorArrays())
    if callbacks:
        result = np.zeros((), np.float32)
        io = popart.PyStepIOCallback(lambda *_: data, lambda _: 0, lambda _: result, lambda _: 0)
    session.run(io)
    page = Page(tmp_path / "training/report.html")
    assert page.column("hints", 1) == {"enableOutlining": "False"}
    assert page.column("memory", 2)["Weights"] == "60 B" and page.slices("Stage 0")
    path = session.report(tmp_path / "later", calls=1)
    session.run(io)
    assert calls_in(path.parent) == 1
