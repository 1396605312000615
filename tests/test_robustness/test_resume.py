"""A resumed run equals the uninterrupted one."""

import sys
from pathlib import Path

import pytest
import torch

import poptorch
from tests.test_distributed.support import POPRUN, run
from tests.test_robustness.resumable import STEPS, train
from tests.test_robustness.support import Network, Session, data, onnx_model

EXACT = {"rtol": 0, "atol": 0}


def half_pipeline(model, options):
    poptorch.BeginBlock(model.half().layers[3], ipu_id=1)
    options.Precision.enableStochasticRounding(True)
    options.Training.setAutomaticLossScaling(True)
    options.Popart.set("autoRecomputation", 3)


def off_chip_replicas(model, options):
    location = poptorch.TensorLocationSettings().useOnChipStorage(False)
    options.replicationFactor(2).TensorLocations.setOptimizerLocation(location)


def compiled(model, options):
    options.Tremula.backend("inductor")


def tensors(checkpoint):
    return {**checkpoint["model"], **checkpoint["optimizer"]["ipu_state"]}


def load(folder, step):
    return torch.load(folder / f"{step}.pt", weights_only=True)


@pytest.mark.parametrize(
    ("configure", "optimizer"),
    [(half_pipeline, "LAMB"), (off_chip_replicas, "RMSprop"), (compiled, "AdamW")],
)
def test_bit_for_bit_from_the_middle_of_an_epoch(tmp_path, configure, optimizer):
    def run_from(step):
        model, options = Network(dropout=0.3), poptorch.Options().deviceIterations(2)
        options.Training.gradientAccumulation(4)
        options.Tremula.backend("direct")
        configure(model, options.randomSeed(step))  # The checkpoint's random state must win.
        train(model, options, optimizer, tmp_path, step)
        return load(tmp_path, STEPS)

    whole, resumed = run_from(0), run_from(2)
    torch.testing.assert_close(tensors(resumed), tensors(whole), **EXACT)
    assert resumed["rng_state"] == whole["rng_state"]
    earlier = load(tmp_path, STEPS - 1)["model"]
    assert not any(torch.equal(x, earlier[name]) for name, x in whole["model"].items())


def test_sharded_state_resumes_in_one_process_with_more_replicas(tmp_path):
    program = Path(__file__).with_name("resumable.py")
    flags = ("--num-instances=2", "--num-replicas=2")
    job = run(
        *POPRUN,
        *flags,
        sys.executable,
        "-m",
        "tests.test_robustness.resumable",
        tmp_path,
        cwd=program.parents[2],
    )
    assert job.status == 0, job.err
    whole = load(tmp_path, STEPS)
    train(Network(), poptorch.Options().replicationFactor(4), "AdamW", tmp_path, 2)
    torch.testing.assert_close(tensors(load(tmp_path, STEPS)), tensors(whole))


def test_pytorchs_random_state_resumes_a_plain_shuffled_loader():
    def loader():
        samples = torch.utils.data.TensorDataset(*data(12))
        return poptorch.DataLoader(poptorch.Options(), samples, batch_size=4, shuffle=True)

    whole = loader()
    first, state, second = list(whole), torch.get_rng_state(), list(whole)
    resumed = loader()
    torch.set_rng_state(state)
    torch.testing.assert_close(list(resumed), second, **EXACT)
    assert not torch.equal(first[0][0], second[0][0])


@pytest.mark.parametrize(("dropout", "replicas"), [(0.3, 1), (0.0, 2)])
def test_a_popart_session(tmp_path, dropout, replicas):
    model, loss = onnx_model(dropout)
    whole, path = Session(model, loss).train(range(3)), str(tmp_path / "model.onnx")
    whole.popart.modelToHost(path)
    resumed = Session(path, loss, replicas)
    resumed.popart.setRNGState(whole.popart.getRNGState())
    weights = [session.train(range(3, 6)).weights() for session in (resumed, whole)]
    torch.testing.assert_close(*weights, **EXACT if replicas == 1 else {})
