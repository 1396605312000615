"""``save``, ``compileAndExport``, ``load`` and ``loadExecutable``."""

import json
import resource
import zipfile

import pytest
import torch

import poptorch
from tests.test_poptorch.support import Regression, assert_same_weights, batch, twins


class Noisy(Regression):
    def __init__(self):
        super().__init__()
        poptorch.BeginBlock(self.second, "second", ipu_id=1)

    def forward(self, x, target=None):
        return super().forward(torch.nn.functional.dropout(x, 0.3), target)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.poptorch"


@pytest.fixture
def exported(path):
    model = Regression()
    poptorch.inferenceModel(model).compileAndExport(path, batch()[0])
    return model


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)


def test_a_loaded_trainer_carries_on_bit_for_bit(path):
    model = Noisy()
    options = poptorch.Options().replicationFactor(2).randomSeed(5)
    options.setExecutionStrategy(poptorch.ShardedExecution(poptorch.AutoStage.AutoIncrement))
    options.Training.gradientAccumulation(2)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters(), 0.1))
    trainer(*batch())
    trainer.save(path)
    loaded = poptorch.load(path)
    assert loaded.options.toDict() == trainer.options.toDict()
    for _ in range(2):
        torch.testing.assert_close(loaded(*batch()), trainer(*batch()), rtol=0, atol=0)
    assert_same_weights(loaded.model, model, rtol=0, atol=0)


def test_a_model_compiled_offline_runs_with_edited_options(path):
    model, (x, _) = Regression(), batch()
    poptorch.inferenceModel(model, poptorch.Options().useOfflineIpuTarget()).compileAndExport(
        path, x
    )
    loaded = poptorch.load(path, lambda options: options.useIpuId(3))
    assert loaded.isCompiled() and loaded.options.ipu_id == 3
    torch.testing.assert_close(loaded(x), model(x))


def test_without_the_model_the_caller_supplies_it(path):
    poptorch.inferenceModel(Regression()).compileAndExport(path, batch()[0], export_model=False)
    with pytest.raises(AssertionError, match="loadExecutable"):
        poptorch.load(path)
    model = Regression()
    compiled = poptorch.inferenceModel(model)
    compiled.loadExecutable(path)
    assert compiled.isCompiled()
    torch.testing.assert_close(compiled(batch()[0]), model(batch()[0]))
    other = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))
    with pytest.raises(poptorch.Error, match="deviceIterations=1, but this model has 2"):
        other.loadExecutable(path)


def test_the_file_holds_no_input_data(path):
    x = torch.randn(2000, 3)
    poptorch.inferenceModel(Regression()).compileAndExport(path, x)
    assert x[:4].numpy().tobytes() not in path.read_bytes()


def test_a_full_disk_leaves_the_last_good_file(path, exported):
    compiled = poptorch.inferenceModel(torch.nn.Linear(300, 300))
    compiled.compile(torch.ones(300))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (100, 3000, 200_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(poptorch.Error, match=r"Cannot write .* unharmed"):
                compiled.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(path.parent.iterdir()) == [path]
    assert_same_weights(poptorch.load(path).model, exported)


def test_a_model_that_cannot_be_pickled_leaves_the_last_good_file(path, exported):
    with pytest.raises(poptorch.Error, match="top level of a module"):
        poptorch.inferenceModel(lambda x: x + 1).compileAndExport(path, torch.ones(1))
    assert_same_weights(poptorch.load(path).model, exported)


def flip_a_weight(path, model):
    data = bytearray(path.read_bytes())
    data[data.index(model.first.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, _: path.write_bytes(b""), "damaged"),
        (lambda path, _: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (flip_a_weight, "damaged"),
        (lambda path, model: torch.save(model.state_dict(), path), "Tremula did not save it"),
        (lambda path, _: rewrite(path, lambda m: m.pop("options")), "damaged"),
        (lambda path, _: rewrite(path, lambda m: m.update(version=99)), "Upgrade Tremula"),
    ],
)
def test_bad_files_are_refused(path, exported, damage, message):
    damage(path, exported)
    with pytest.raises(poptorch.Error, match=message):
        poptorch.load(path)


def test_a_class_that_is_gone_is_named(path, monkeypatch):
    model, _ = twins(Noisy)
    options = poptorch.Options().deviceIterations(2)
    poptorch.inferenceModel(model, options).compileAndExport(path, batch()[0])
    monkeypatch.delitem(globals(), "Noisy")
    with pytest.raises(poptorch.Error, match=r"cannot be found.*Noisy"):
        poptorch.load(path)
