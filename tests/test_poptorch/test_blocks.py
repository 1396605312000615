import pickle

import pytest
import torch

import poptorch
from poptorch import MatMulSerializationMode, Stage
from tests.test_poptorch.support import Regression, assert_same_weights, batch, eager_steps, twins


def three_blocks(x):
    for name, ipu in (("a", 0), ("b", 1), ("c", 0)):
        with poptorch.Block(name, ipu):
            x = x * 2
    return x


def placement(model, strategy):
    options = poptorch.Options().setExecutionStrategy(strategy).deviceIterations(8)
    compiled = poptorch.inferenceModel(model, options.useOfflineIpuTarget())
    compiled.compile(torch.ones(8, 3))
    blocks = compiled._executable.program.blocks
    return [(block.stage, block.ipu, block.phase) for block in blocks]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (poptorch.PipelinedExecution(), [(0, 0, None), (1, 1, None)]),
        (
            poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement),
            [(1, 0, None), (2, 1, None), (3, 0, None)],
        ),
        (poptorch.ShardedExecution("a", Stage("b", "c").ipu(3)), [(0, 0, None), (1, 3, None)]),
        (poptorch.ParallelPhasedExecution("a", "b", "c"), [(0, 0, 0), (1, 1, 1), (2, 0, 2)]),
        (poptorch.SerialPhasedExecution(Stage("a", "b").ipu(0), "c"), [(0, 0, 0), (1, 0, 1)]),
    ],
)
def test_strategies_place_blocks(strategy, expected):
    assert placement(three_blocks, strategy) == expected


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: poptorch.PipelinedExecution("a", "b"), AssertionError, "Unknown Block 'c'"),
        (lambda: poptorch.PipelinedExecution("a", "a"), AssertionError, "more than one stage"),
        (lambda: poptorch.ParallelPhasedExecution("b", "a", "c"), poptorch.Error, "even phases"),
        (poptorch.SerialPhasedExecution, AssertionError, "specify the phases"),
    ],
)
def test_bad_strategies(make, error, message):
    with pytest.raises(error, match=message):
        placement(three_blocks, make())


def test_an_operator_after_a_block_needs_another():
    options = poptorch.Options().deviceIterations(2)
    with pytest.raises(poptorch.Error, match="No active Block"):
        poptorch.inferenceModel(lambda x: three_blocks(x) + 1, options)(torch.ones(2))


def test_begin_block_survives_pickling_and_can_be_removed():
    model, strategy = Regression(), poptorch.PipelinedExecution()
    assert poptorch.BeginBlock(model.second, ipu_id=1) is model.second
    with pytest.raises(poptorch.Error, match="already been assigned"):
        poptorch.BeginBlock(model.second, ipu_id=1)
    model = pickle.loads(pickle.dumps(model))
    assert "(second): BeginBlock(user_id=None, ipu_id=1) Linear(" in poptorch.module_repr(model)
    assert placement(model, strategy) == [(0, 0, None), (1, 1, None)]
    poptorch.removeBlocks(model)
    assert poptorch.module_repr(model) == repr(model)
    assert placement(model, strategy) == [(0, 0, None)]


def test_functions_as_blocks_are_numbered_in_order():
    first, second = poptorch.BlockFunction()(torch.sin), poptorch.BeginBlock(torch.cos)
    strategy = poptorch.PipelinedExecution(Stage("0").ipu(2), Stage("1").ipu(3))
    assert placement(lambda x: second(first(x)), strategy) == [(0, 2, None), (1, 3, None)]


@pytest.mark.parametrize(
    "strategy",
    [
        poptorch.PipelinedExecution(),
        poptorch.ShardedExecution(),
        poptorch.ParallelPhasedExecution("first", "second"),
    ],
)
def test_blocks_do_not_change_training(strategy):
    model, reference = twins()
    poptorch.BeginBlock(model.first, "first", 0)
    poptorch.BeginBlock(model.second, "second", 1)
    model.first.register_forward_hook(lambda _, __, out: poptorch.recomputationCheckpoint(out))
    options = poptorch.Options().setExecutionStrategy(strategy)
    options.Training.gradientAccumulation(4)
    poptorch.trainingModel(model, options)(*batch())
    eager_steps(reference)
    assert_same_weights(model, reference)


def test_a_pipeline_must_be_filled():
    model = Regression()
    poptorch.BeginBlock(model.second, ipu_id=1)
    with pytest.raises(poptorch.Error, match=r"deviceIterations must be .* stages \(2\)"):
        poptorch.inferenceModel(model)(batch()[0])
    with pytest.raises(poptorch.Error, match=r"gradientAccumulation must be .* stages \(3\)"):
        poptorch.trainingModel(model)(*batch())


@pytest.mark.parametrize("mode", list(MatMulSerializationMode))
def test_serialized_matmul(mode):
    a, b = torch.randn(4, 6), torch.randn(6, 8)
    model = poptorch.inferenceModel(lambda a, b: poptorch.serializedMatMul(a, b, mode, 2))
    torch.testing.assert_close(model(a, b), a @ b)
