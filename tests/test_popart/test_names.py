"""The table of PopART's names agrees with the code, and with the manual."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

import popart
import popart_core
from popart._session.hints import fields
from tests.test_popart import support
from tremula.sdk.entry import Effect
from tremula.sdk.popart_names import ENTRIES, OPTIONS

ROWS = {row.name.removeprefix("popart."): row for row in ENTRIES}
IMPOSSIBLE = [name for name, row in ROWS.items() if row.effect is Effect.IMPOSSIBLE]


def test_every_row_names_something_once():
    assert len(ROWS) == len(ENTRIES)
    for name in ROWS:
        owner, *path = name.split(".")
        found = getattr(popart, owner)
        functools.reduce(getattr, path, found() if path and owner == "SessionOptions" else found)


def test_every_public_name_has_a_row():
    names = {name for name in popart.__all__ if not name.startswith("reserved")}
    for kind in (popart.InferenceSession, popart.TrainingSession):
        names |= {f"{kind.__name__}.{name}" for name in dir(kind) if not name.startswith("_")}
    assert names <= ROWS.keys()
    assert dict(fields(popart.SessionOptions())).keys() <= OPTIONS.keys()
    assert all(getattr(popart_core, name) is getattr(popart, name) for name in popart.__all__)


def test_the_code_reads_every_semantic_option():
    source = "".join(f.read_text() for f in Path(popart.__file__).parent.glob("_session/*.py"))
    for name, _ in fields(popart.SessionOptions()):
        if OPTIONS[name].effect is Effect.SEMANTIC and name != "globalReplicationFactor":
            assert f".{name.split('.')[-1]}" in source, name


@pytest.mark.parametrize("name", [name for name in IMPOSSIBLE if "Options" not in name])
def test_the_impossible_names_the_way_round(name):
    net, opts = support.network(), support.options(instrumentWithHardwareCycleCounter=True)
    owner, _, last = name.rpartition(".")
    target = popart
    if owner:
        target = (support.training if "Training" in owner else support.inference)(net, opts=opts)
        support.step(target, support.data())
    with pytest.raises((popart.popart_exception, popart.poplar_exception)) as error:
        getattr(target, last)()
    assert ROWS[name].note in str(error.value)


def test_the_manual_has_every_impossible_name():
    manual = (Path(__file__).parents[2] / "docs/popart.md").read_text()
    assert [name for name in IMPOSSIBLE if name.split(".")[-1] not in manual] == []


def test_the_enumerations_load_without_pytorch():
    code = "import popart, sys; popart.ReductionType; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
