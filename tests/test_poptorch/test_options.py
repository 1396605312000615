import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch

import poptorch
from tests.test_poptorch.support import Regression, batch
from tremula.plan import Grouping, Location, Reduction, Strategy, Tuning
from tremula.sdk.session_options import SESSION_OPTIONS


def plan_for(options, rows=4):
    trainer = poptorch.trainingModel(Regression(), options)
    trainer(*batch(rows))
    return trainer._compiled.plan


@pytest.mark.parametrize(
    "change",
    [
        lambda o: o.deviceIterations(2),
        lambda o: setattr(o, "replication_factor", 2),
        lambda o: o.Training.gradientAccumulation(2),
        lambda o: o.Precision.enableStochasticRounding(True),
        lambda o: o._Popart.set("enableOutlining", False),
        lambda o: o.TensorLocations.numIOTiles(32),
        lambda o: o.Tremula.maxFusion(1),
        lambda o: o.setExecutionStrategy(poptorch.ShardedExecution()),
    ],
)
def test_wrapping_freezes_options_but_not_their_clones(change):
    options = poptorch.Options()
    poptorch.inferenceModel(Regression(), options)
    before = repr(options)
    with pytest.raises(AttributeError, match="frozen"):
        change(options)
    change(options.clone())
    change(copy.deepcopy(pickle.loads(pickle.dumps(options))))
    assert repr(options) == before


def test_a_clone_has_one_set_of_popart_options():
    clone = poptorch.Options().clone()
    clone.Precision.enableStochasticRounding(True)
    assert clone.Popart.options["enableStochasticRounding"] is True


def test_options_reach_the_plan(tmp_path):
    options = poptorch.Options().deviceIterations(2).replicationFactor(4)
    options.inputReplicaGrouping(2, poptorch.CommGroupType.Orthogonal)
    options.enableExecutableCaching(tmp_path).setExecutionStrategy(poptorch.ShardedExecution())
    options.Training.gradientAccumulation(3)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    options.Precision.enableStochasticRounding(True).enableFloatingPointExceptions(True)
    options.Popart.set("autoRecomputation", 3)
    options.Distributed.configureProcessId(1, 2)
    options.TensorLocations.setOptimizerLocation(
        poptorch.TensorLocationSettings()
        .useOnChipStorage(False)
        .useReplicatedTensorSharding()
        .minElementsForOffChip(5)
    )
    options.Tremula.backend("direct").maxFusion(2).fusionBudgetMB(7).mergeStages(False)
    plan = plan_for(options, rows=12)
    assert (plan.iterations, plan.accumulation, plan.replicas, plan.processes) == (2, 3, 4, 1)
    assert plan.input_groups == (Grouping(2, 2),) * 2
    assert (plan.reduction, plan.strategy) == (Reduction.SUM, Strategy.SHARDED)
    assert plan.recompute and plan.stochastic_rounding and plan.check_floats
    assert plan.optimizer_location == Location(True, True, 5)
    assert plan.weight_location == Location()
    assert plan.tuning == Tuning("direct", 2, 7, False, str(tmp_path / "tremula"))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("enableOutline", True, "Unknown bool option enableOutline. Did you mean enableOutlining"),
        ("enableOutlining", "yes", "Unknown string option enableOutlining.*type bool"),
        ("dotChecks", object(), "Unknown value type"),
        ("autoRecomputation", 5, "out of range"),
        ("customCodelets", ["vertex.cpp"], "PyTorch function"),
    ],
)
def test_bad_popart_options_raise_at_compilation(key, value, message):
    options = poptorch.Options()
    options.Popart.set(key, value)
    with pytest.raises(poptorch.Error, match=message):
        plan_for(options)


def test_every_session_option_takes_a_value_of_its_kind():
    values = {name: row.kind() for name, row in SESSION_OPTIONS.items()}
    assert poptorch.poptorch_core._validateOptions(values) is None


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda o: o.deviceIterations(2.0), AssertionError),
        (lambda o: setattr(o, "device_iteration", 2), AssertionError),
        (lambda o: o.outputMode(poptorch.OutputMode.EveryN), AssertionError),
        (lambda o: o.inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive), ValueError),
        (lambda o: o.Training.accumulationAndReplicationReductionType(0), ValueError),
        (lambda o: o.Tremula.backend("xla"), poptorch.Error),
        (lambda o: o.Tremula.maxFusion(0), poptorch.Error),
    ],
)
def test_a_refused_setting_changes_nothing(change, error):
    options = poptorch.Options()
    with pytest.raises(error):
        change(options)
    assert repr(options) == repr(poptorch.Options())


def test_zero_iterations_are_refused():
    with pytest.raises(poptorch.Error, match="device_iterations must be at least 1"):
        plan_for(poptorch.Options().deviceIterations(0))


def test_file_of_options(tmp_path):
    path = tmp_path / "run.conf"
    path.write_text(
        "# A comment\n\n  deviceIterations(2 * 4).replicationFactor(2)  # And another\n"
        "outputMode(poptorch.OutputMode.EveryN, output_return_period=2)\n"
        "_Popart.set('outlineThreshold', -float('inf'))\n"
        "Precision.setPartialsType(torch.half)\n"
        "setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage('a').ipu(1)))\n"
    )
    expected = poptorch.Options().deviceIterations(8).replicationFactor(2)
    expected.outputMode(poptorch.OutputMode.EveryN, 2).Precision.setPartialsType(torch.half)
    expected.setExecutionStrategy(poptorch.ShardedExecution())
    expected.Popart.set("outlineThreshold", -float("inf"))
    assert poptorch.Options().loadFromFile(path).toDict() == expected.toDict()


@pytest.mark.parametrize(
    "line",
    [
        "logDir(open('{marker}', 'w').name)",
        "logDir('.'); import os",
        "logDir(poptorch.Stage.__name__)",
        "deviceIterations(2",
        "deviceIteration(2)",
        "deviceIterations('2')",
    ],
)
def test_a_bad_line_is_named_and_nothing_is_applied(tmp_path, line):
    path, marker = tmp_path / "run.conf", tmp_path / "marker"
    path.write_text("replicationFactor(2)\n\n" + line.format(marker=marker))
    options = poptorch.Options()
    with pytest.raises(poptorch.ConfigFileError, match=r'run\.conf", line 3'):
        options.loadFromFile(path)
    assert options.replication_factor == 1
    assert not marker.exists()


def test_default_options_from_the_environment(monkeypatch):
    monkeypatch.setenv(
        "POPTORCH_DEFAULT_OPTIONS",
        '{"outputMode": ["OutputMode.EveryN", 2], "Training.gradientAccumulation": 3}',
    )
    options = poptorch.Options()
    assert (options.output_mode, options.output_return_period) == (poptorch.OutputMode.EveryN, 2)
    assert options.Training.gradient_accumulation == 3


def test_log_level(capsys):
    poptorch.setLogLevel("DEBUG")
    try:
        poptorch.poptorch_core._validateOptions({"enableOutlining": True})
    finally:
        poptorch.setLogLevel("WARN")
    poptorch.poptorch_core._validateOptions({"enableOutlining": False})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("[debug] poptorch.Options set enableOutlining to value true")
    with pytest.raises(ValueError, match="Unknown log level"):
        poptorch.setLogLevel("LOUD")


def test_logging_and_caching_from_the_environment(tmp_path):
    log, cache = tmp_path / "log", str(tmp_path / "cache")
    variables = {"LOG_LEVEL": "INFO", "LOG_DEST": str(log), "CACHE_DIR": cache}
    program = (
        "import poptorch, torch; model = poptorch.inferenceModel(torch.nn.ReLU()); "
        "model(torch.ones(1)); print(model._executable.plan.tuning.cache_dir)"
    )
    environment = os.environ | {f"POPTORCH_{name}": value for name, value in variables.items()}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == f"{cache}/tremula" and "poptorch::python" not in done.stderr
    assert "[info] POPTORCH_CACHE_DIR is set" in log.read_text()
    assert "[debug]" not in log.read_text()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_other_systems_save_them(tmp_path, encoding, newline):
    path = tmp_path / "run.conf"
    lines = ["deviceIterations(3) # caf\u00e9", "\treplicationFactor(2) "]
    path.write_bytes(newline.join(lines).encode(encoding))
    options = poptorch.Options().loadFromFile(path)
    assert (options.device_iterations, options.replication_factor) == (3, 2)


def test_an_empty_file_of_options_warns(tmp_path, capsys):
    (tmp_path / "run.conf").touch()
    poptorch.Options().loadFromFile(tmp_path / "run.conf")
    assert "run.conf sets no option" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line", ["device_iterations = 0", "replicationFactor(-1)", "Training.gradientAccumulation(0)"]
)
def test_a_count_below_one_in_a_file_is_quoted_as_it_is_now(tmp_path, line):
    for text in ("nonsense(1)", line):
        (tmp_path / "run.conf").write_text(text)
        with pytest.raises(poptorch.ConfigFileError) as caught:
            poptorch.Options().loadFromFile(tmp_path / "run.conf")
    assert "at least 1" in str(caught.value) and "nonsense" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "mode"), [("'False'", 0), ("enabled='false'", 0), ("bool('False')", 0), ("'True'", 2)]
)
def test_a_switch_in_quotes_means_what_it_says(tmp_path, text, mode):
    path = tmp_path / "run.conf"
    path.write_text(f"enableSyntheticData({text})")
    options = poptorch.Options()
    options.loadFromFile(path)
    assert options.Popart.options["syntheticDataMode"] == mode
    path.write_text("enableSyntheticData('off')")
    with pytest.raises(poptorch.ConfigFileError, match="neither True nor False"):
        options.loadFromFile(path)
