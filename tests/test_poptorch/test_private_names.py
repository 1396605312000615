"""What libraries built on the SDK reach for, used in the ways that they use it."""

import importlib.metadata

import pytest
import torch

import poptorch
from poptorch import _impl
from poptorch._args_parser import ArgsParser
from tests.test_poptorch.support import (
    Regression,
    assert_same_weights,
    batch,
    eager_steps,
    trained,
    twins,
)


def test_the_distribution_has_the_sdks_version():
    assert importlib.metadata.version("poptorch") == poptorch.__version__


def test_a_model_can_be_unwrapped_for_a_while():
    trainer, model, reference = trained()
    assert trainer._user_model.__class__.__bases__ == (Regression,)
    _impl.unwrapModelIfNecessary(model)
    assert type(model) is Regression and not _impl.isWrapped(model)
    assert_same_weights(model, reference)
    _impl.rewrapModelIfNecessary(model)
    assert _impl.isWrapped(model)
    trainer(*batch())
    eager_steps(reference)
    assert_same_weights(model, reference)


def test_an_executor_shows_what_it_was_compiled_for():
    trainer = poptorch.trainingModel(Regression(), poptorch.Options().replicationFactor(2))
    assert trainer._executable is None
    trainer(*batch())
    assert trainer._executable
    assert [x.shape for x in trainer._executable_inputs.args] == [(4, 3), (4, 2)]
    options = trainer._options
    assert options.toDict()["replication_factor"] == options._values["replication_factor"] == 2
    assert options.Training.toDict()["gradient_accumulation"] == 1
    assert options._popart is options._Popart


def test_the_executor_and_its_parser_can_be_subclassed():
    class Parser(ArgsParser):
        def __init__(self):
            pass

    class Executor(poptorch.PoplarExecutor):
        def __init__(self, model):
            super().__init__(model, None, True, poptorch_version=poptorch.__version__)
            self._args_parser = Parser()

    (model, reference), (x, target) = twins(), batch()
    Executor(model)(x=x, target=target)
    eager_steps(reference)
    assert_same_weights(model, reference)


def test_operators_in_torchs_namespace_are_differentiable():
    ops = torch.ops.poptorch

    class Raw(Regression):
        def forward(self, x, target):
            ops.push_name_scope("all")
            out = ops.set_available_memory(ops.nop(super().forward(x)), 0.5)
            out = ops.internal_cast(ops.recomputation_checkpoint(out), "FLOAT")
            ops.pop_name_scope()
            return ops.internal_cast(out, "FLOAT16"), ops.identity_loss((out - target) ** 2, 1)

    (model, _), (reference, _) = twins(Raw), twins()
    out, _ = poptorch.trainingModel(model)(*batch())
    torch.testing.assert_close(out, reference(batch()[0]).half())
    eager_steps(reference)
    assert_same_weights(model, reference)


def test_errors_can_be_caught_by_their_native_name():
    with pytest.raises(poptorch.poptorch_core.Error, match="Couldn't find a loss"):
        poptorch.trainingModel(Regression())(batch()[0])


def test_an_error_on_purpose_keeps_its_contexts_out_of_its_message():
    core = poptorch.poptorch_core
    with pytest.raises(poptorch.RecoverableError, match="topLevel") as caught:
        core._throwTestError(core.TestErrorType.PoplarRecoverableFullReset)
    line, *contexts = caught.value.location.splitlines()
    assert line.startswith(__file__) and len(contexts) == 2
    assert "Level" not in caught.value.message
