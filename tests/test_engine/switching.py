"""Run by two processes, whose code is ready at different calls. Direct code stands in for it."""

import itertools
import warnings
from types import SimpleNamespace
from unittest import mock

import torch

import popdist
import poptorch
from tests.test_engine.models import mlp
from tests.test_engine.plans import process_options
from tremula.backends import direct
from tremula.runtime import backend_switch, compile_costs
from tremula.runtime.candidate import Candidate
from tremula.runtime.trial import Trial

INDEX = popdist.getInstanceIndex()


def back_ends_used(wrong_in):
    polls, load = itertools.count(1), Candidate.load
    batch = SimpleNamespace(remaining=lambda: next(polls) < 2 + 2 * INDEX, failures={})

    def load_stand_in(candidate, failure):
        kernel = direct.build(candidate.routine)

        def code(arguments):
            results = kernel(list(arguments))
            if wrong_in == INDEX:
                arguments[list(candidate.routine.arguments).index(candidate.routine.writes[0])] += 1
            return results

        with mock.patch.object(type(candidate.compilation), "load", return_value=code):
            load(candidate, failure)

    torch.manual_seed(0)
    model, options = mlp(), process_options(1, 2, INDEX)
    options.Tremula.backend("auto")
    trainer = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), 0.1))
    with (
        mock.patch.object(compile_costs, "estimate", return_value=compile_costs.Costs(1, 0, 9, 1)),
        mock.patch.object(backend_switch, "Batch", return_value=batch),
        mock.patch.object(Candidate, "load", load_stand_in),
        mock.patch.object(Trial, "is_faster", return_value=True),
        mock.patch("tremula.cache.Cache.remember"),
        warnings.catch_warnings(record=True) as caught,
    ):
        batches = [model.data(4) for _ in range(6)]
        used = [(trainer(*batch), trainer.summary().backend)[1] for batch in batches]
    trainer.destroy()
    return used, sum("rejected" in str(warning.message) for warning in caught)


if __name__ == "__main__":
    assert back_ends_used(wrong_in=None) == (["direct"] * 4 + ["inductor"] * 2, 0)
    assert back_ends_used(wrong_in=1) == (["direct"] * 6, 1)
    print("switched together")
