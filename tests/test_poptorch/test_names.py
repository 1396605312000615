"""The table of names, held to the SDK's list on one side and to the code on the other."""

import functools
import inspect
from pathlib import Path

import pytest
import torch

import poptorch
from tests.test_poptorch.support import Regression, batch
from tremula.sdk.entry import Effect
from tremula.sdk.poptorch_names import ENTRIES

TABLE = {entry.name: entry for entry in ENTRIES}
SDK_NAMES = [
    f"{owner}.{member}"
    for line in Path(__file__).with_name("sdk_names.txt").read_text().splitlines()[1:]
    for owner, members in [line.split(": ")]
    for member in members.split()
]
GROUPS = ("Training", "Precision", "Jit", "Popart", "Distributed", "TensorLocations")
HINT_ARGUMENTS = {
    "appendToLocationExcludes": ["site-packages"],
    "disableModuleNamescope": [],
    "enableStableNorm": [True],
    "logCycleCount": [True],
    "logDir": ["logs"],
    "maxRepeatLogs": [None],
    "setAvailableMemoryProportion": [{"IPU0": 0.2}],
    "sourceLocationExcludes": [["site-packages"]],
    "syncPattern": [poptorch.SyncPattern.ReplicaAndLadder],
    "Jit.traceModel": [False],
    "Popart.setPatterns": [{"TiedGather": True}],
    "Precision.halfFloatCasting": [poptorch.HalfFloatCastingBehavior.FloatDowncastToHalf],
    "Precision.runningStatisticsAlwaysFloat": [False],
    "Precision.setPartialsType": [torch.half],
    "TensorLocations.numIOTiles": [64],
    "Training.setConvolutionDithering": [True],
}


def find(name, options=None):
    """What a dotted name stands for. Those under ``Options`` are looked up on an instance."""
    _, *path = name.split(".")
    if path[:1] == ["Options"]:
        return functools.reduce(getattr, path[1:], options or poptorch.Options())
    return functools.reduce(getattr, path, poptorch)


def named(effect, prefix="poptorch."):
    return [e.name for e in ENTRIES if e.effect is effect and e.name.startswith(prefix)]


def test_every_name_of_the_sdk_has_one_row():
    assert len(TABLE) == len(ENTRIES)
    assert {name for name in SDK_NAMES if "=" not in name} - TABLE.keys() == set()


def test_enumerations_have_the_sdks_values():
    expected = dict(name.split("=") for name in SDK_NAMES if "=" in name)
    assert {name: str(find(name).value) for name in expected} == expected


def test_every_row_is_in_the_code():
    for name in TABLE:
        find(name)


def test_every_public_name_in_the_code_has_a_row():
    names = {f"poptorch.{name}" for name in poptorch.__all__}
    for module in ("optim", "profiling", "testing"):
        names |= {f"poptorch.{module}.{name}" for name in getattr(poptorch, module).__all__}
    owners = {name: kind for name in names if inspect.isclass(kind := find(name))}
    for path in ("poptorch.Options", *(f"poptorch.Options.{group}" for group in GROUPS)):
        owners[path] = type(find(path))
    for path, owner in owners.items():
        members = [n for n, x in vars(owner).items() if inspect.isfunction(x) and n[0] != "_"]
        # PyTorch wraps the step() that an optimiser inherits, when the first one is made.
        members = [n for n in members if (n, owner.__module__) != ("step", "poptorch.optim")]
        names |= {f"{path}.{member}" for member in members}
    assert names - TABLE.keys() == set()


@pytest.mark.parametrize("name", named(Effect.IMPOSSIBLE))
def test_impossible_names_raise_with_their_way_round(name):
    with pytest.raises(poptorch.Error) as caught:
        find(name)()
    assert TABLE[name].note and TABLE[name].note in str(caught.value)


def test_options_that_are_hints_change_neither_the_plan_nor_the_results():
    options, model = poptorch.Options(), Regression()
    for name in named(Effect.HINT, "poptorch.Options."):
        find(name, options)(*HINT_ARGUMENTS[name.removeprefix("poptorch.Options.")])
    hinted, plain = poptorch.inferenceModel(model, options), poptorch.inferenceModel(model)
    torch.testing.assert_close(hinted(*batch()), plain(*batch()), rtol=0, atol=0)
    assert hinted._executable.plan == plain._executable.plan
