"""Options take effect: the stages, slices and shards exist, and the results stay the same."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import popart
from popart import TensorLocation, TensorLocationSettings, TensorStorage, VirtualGraphMode
from tests.test_distributed.support import POPRUN, needs_linux, run
from tests.test_popart import support
from tests.test_popart.support import assert_close, data, network, options, read, step, training

OFF_CHIP = TensorLocationSettings(TensorStorage.OffChip, 0)
MANUAL = {"virtualGraphMode": VirtualGraphMode.Manual}
PIPELINED = MANUAL | {"enablePipelining": True}
PHASED = {
    "virtualGraphMode": VirtualGraphMode.ExecutionPhases,
    "executionPhaseSettings": popart.ExecutionPhaseSettings(phases=3),
}
MOMENTUM = popart.SGD(
    {"defaultMomentum": (0.0, False)}, [], popart.SGDAccumulatorAndMomentum.Separate
)
"""Plain SGD, but with state."""


def trained(net, opts, ipus=1):
    """A session whose step has been checked against eager PyTorch."""
    x = data(1, opts.accumulationFactor, opts.replicatedGraphCount)
    session = training(net, MOMENTUM, opts, ["Gradient___w1", "Gradient___x"], ipus=ipus)
    step(session, x)
    assert_close(read(session), support.descend(net.weights, x))
    return session


@pytest.mark.parametrize(
    ("settings", "overlapped"),
    [
        (MANUAL, False),
        (PIPELINED, True),
        (PIPELINED | {"virtualGraphMode": VirtualGraphMode.Auto}, True),
        (PHASED, False),
    ],
    ids=["sharded", "pipelined", "automatic", "phased"],
)
def test_stages_exist(settings, overlapped):
    opts = options(5, 2, **settings)
    opts.Tremula.mergeStages(False)
    by_hand = opts.virtualGraphMode is VirtualGraphMode.Manual
    summary = trained(network(annotate=by_hand), opts, ipus=6).summary()
    assert (summary.stages, summary.overlapped) == (3, overlapped)


def test_a_pipeline_recomputes_and_streams_its_optimiser_state():
    opts = options(
        6,
        2,
        **PIPELINED,
        autoRecomputation=popart.RecomputationType.Standard,
        optimizerStateTensorLocationSettings=OFF_CHIP,
    )
    summary = trained(network(annotate=True), opts, ipus=6).summary()
    assert (summary.stages, summary.overlapped, summary.recomputed_segments) == (3, True, 2)
    assert [place.off_chip for place in summary.optimizer_state.values()] == [True] * 3
    assert not any(p.off_chip for p in [*summary.weights.values(), *summary.accumulators.values()])


def test_one_tensor_can_have_its_own_location():
    opts = options(2, weightTensorLocationSettings=OFF_CHIP)
    opts.tensorLocationSettingsOverride = {
        "w1": TensorLocation(TensorStorage.OnChip),
        "Accl1___w2": TensorLocation(TensorStorage.OffChip),
        "Accum___w0": TensorLocation(TensorStorage.OffChip),
    }
    summary = trained(network(), opts).summary()
    found = summary.weights | summary.optimizer_state | summary.accumulators
    off_chip = {name for name, place in found.items() if place.off_chip}
    assert off_chip == {"w0", "w2", ("w2", "velocity"), ("w0", 0)}


@pytest.mark.parametrize("slices", [0, 2, 3])
def test_a_serialised_product_runs_in_slices(slices):
    session = trained(network(serialize=slices), options(2))
    with torch.profiler.profile(record_shapes=True) as profile:
        step(session, data(2))
    products = [e.input_shapes[:2] for e in profile.events() if e.name in ("aten::mm", "aten::bmm")]
    whole = [support.WIDTH, support.WIDTH]
    piece = [support.WIDTH, support.WIDTH // max(slices, 1)]
    assert sum(right[-2:] == piece for _, right in products) >= 3 * max(slices, 1)
    assert any(right[-2:] == whole for _, right in products) == (not slices)


@pytest.mark.parametrize("strategy", popart.MeanReductionStrategy)
def test_a_mean_reduction_divides_by_micro_batches_and_replicas(strategy):
    net, x = network(), data(1, 3, 2)
    opts = options(3, 2, accumulationAndReplicationReductionType=popart.ReductionType.Mean)
    opts.meanAccumulationAndReplicationReductionStrategy = strategy
    opts.Tremula.maxFusion(1)
    session = training(net, opts=opts, ipus=2)
    step(session, x)
    assert_close(read(session), support.descend(net.weights, x, 0.1 / 6))


def test_the_forward_only_program_does_not_train():
    net, x = network(annotate=True), data(1, 5)
    opts = options(5, **PIPELINED, createImplicitPipeliningFwdOnlyProgram=True)
    session = training(net, None, opts, [net.output], ipus=3)
    anchors, weights = step(session, x), support.descend(net.weights, x)
    session.run("implicitPipeliningFwdOnly", popart.PyStepIO({"x": x}, anchors))
    assert_close(anchors[net.output], support.reference(weights, x[0])[0])
    assert_close(read(session), weights)


def test_stochastic_rounding_keeps_updates_that_half_precision_would_lose():
    net, moved = network(dtype=np.float16), {}
    for rounding in (False, True):
        opts = options(enableStochasticRounding=rounding)
        session = training(net, popart.ConstSGD(1e-5), opts, batches=200)
        session.setRandomSeed(0)
        step(session, data(200, dtype=np.float16))
        large = abs(net.weights["w2"]) > 0.1
        moved[rounding] = (read(session)["w2"] != net.weights["w2"])[large].any()
    assert moved == {False: False, True: True}


def test_stochastic_rounding_makes_half_anchors_unbiased():
    builder, opts = popart.Builder(), options(enableStochasticRounding=True)
    x = builder.addInputTensor("FLOAT16", [2000], "x")
    y = builder.aiOnnx.add([x, builder.aiOnnx.constant(np.float16([2**-12]))])
    session = support.inference(None, opts, [y], batches=2, model=builder.getModelProto())
    session.setRandomSeed(0)
    first, second = step(session, np.ones((2, 2000), np.float16))[y]
    assert set(first) == {1, 1 + 2**-10} and (first != second).any()
    assert (first > 1).mean() == pytest.approx(0.25, abs=0.04)


def test_rounding_an_anchor_of_an_early_stage_leaves_training_alone():
    net, x, weights = network(True, 0.25, dtype=np.float16), data(6, dtype=np.float16), []
    for anchors in ([], ["Tanh:0", net.loss]):
        opts = options(6, enablePipelining=True, enableStochasticRounding=True)
        opts.virtualGraphMode = popart.VirtualGraphMode.Manual
        session = training(net, None, opts, anchors, ipus=3)
        session.setRandomSeed(0)
        found = step(session, x)
        weights.append(read(session))
    assert_close(*weights, 0)
    assert_close(found["Tanh:0"], np.tanh(x.astype(float) @ net.weights["w0"]), 1e-3)


def test_automatic_loss_scaling_backs_off_and_is_saved(tmp_path):
    net, opts = network(dtype=np.float16), options()
    opts.automaticLossScalingSettings.enabled = True
    optimizer, bad = popart.SGD({"lossScaling": (8, False)}), data(2, dtype=np.float16) * np.nan
    session = training(net, optimizer, opts, ["finalLossScale"], 2)
    assert step(session, bad)["finalLossScale"].tolist() == [8, 4]
    assert_close(read(session), net.weights, 0)
    session.modelToHost(tmp_path / "model.onnx")
    resumed = training(net, optimizer, opts, ["finalLossScale"], 3, model=tmp_path / "model.onnx")
    assert step(resumed, data(3, dtype=np.float16))["finalLossScale"].tolist() == [2] * 3


@pytest.mark.parametrize(
    ("edge", "scales"), [(0.5, [8, 16, 16, 32, 32]), (1e-12, [8, 4, 4, 2, 2])], ids=["room", "none"]
)
def test_the_loss_scale_follows_the_headroom(edge, scales):
    net, x = network(dtype=np.float16), data(5, dtype=np.float16)
    settings = popart.AutomaticLossScalingSettings(True, binEdgeLocation=edge, updatePeriod=2)
    opts = options(automaticLossScalingSettings=settings)
    session = training(net, popart.SGD({"lossScaling": (8, False)}), opts, ["finalLossScale"], 5)
    assert step(session, x)["finalLossScale"].tolist() == scales
    assert_close(read(session), support.descend(net.weights, x), 2e-3)


def test_floating_point_checks_stop_the_program():
    builder = popart.Builder()
    y = builder.aiOnnx.sqrt([builder.addInputTensor("FLOAT", [1], "x")])
    opts = options(enableFloatingPointChecks=True)
    session = support.inference(None, opts, [y], model=builder.getModelProto())
    with pytest.raises(popart.poplar_application_runtime_error, match="Sqrt"):
        step(session, np.float32([-1]))


@needs_linux
def test_instances_hold_shards_and_train_as_one(tmp_path):
    program = Path(__file__).parent / "programs/sharded.py"
    job = run(*POPRUN, "--num-instances=2", "--num-replicas=4", sys.executable, program, tmp_path)
    assert job.status == 0, job.err
    expected = support.descend(network().weights, data(2, 4))
    for instance in range(2):
        found = json.loads((tmp_path / f"{instance}.json").read_text())
        assert found["shard_bytes"] == [support.WIDTH**2 * 4 // 2] * 3
        assert_close(found["weights"], expected)


@pytest.mark.parametrize(
    ("opts", "ipus", "message"),
    [
        (popart.SessionOptions(accumulationFactor=2), 1, "enableGradientAccumulation is false"),
        (options(replicas=2), 1, "divisible by the replication factor"),
        (options(enablePipelining=True), 4, "Pipelining requires more than 1 IPU"),
        (options(4, **PIPELINED), 4, r"number of pipeline stages \(5\)"),
        (options(**MANUAL), 2, "invalid virtual graph 2"),
        (options(customCodelets=["op.cpp"]), 1, "Codelets need Poplar"),
        (options(tensorLocationSettingsOverride={"w7": TensorLocation()}), 1, "'w7'"),
    ],
)
def test_options_that_cannot_work(opts, ipus, message):
    with pytest.raises(popart.popart_exception, match=message):
        training(network(annotate=True), opts=opts, ipus=ipus)


def test_misspelt_and_mistyped_options():
    with pytest.raises(AttributeError, match="Did you mean enablePipelining"):
        popart.SessionOptions().enablePipeline = True
    with pytest.raises(TypeError, match="accumulationFactor takes a value of type int"):
        popart.SessionOptions().accumulationFactor = "2"


def test_the_report_lists_the_hints(tmp_path):
    session = training(network(), opts=options(enableOutlining=False))
    text = session.report(tmp_path, calls=0).read_text()
    assert "enableOutlining" in text and "aliasZeroCopy" not in text
