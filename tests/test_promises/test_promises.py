"""What an earlier release stored still opens, and what it made public is still there."""

import inspect
import json
from pathlib import Path

import pytest
import torch

from tests.test_promises import runs, surface


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.name)
def release(request):
    return request.param


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_run_resumes_from_its_file_and_ends_where_it_did(release, name):
    expected = torch.load(release / "ends.pt", weights_only=True)[name]
    torch.testing.assert_close(
        runs.RUNS[name](release, resume=True), expected, atol=2e-5, rtol=1e-4
    )


def test_a_reader_of_old_traces_can_read_a_new_one(release, tmp_path):
    def fields(trace):
        return {
            (event["ph"], event["pid"], field)
            for event in trace["traceEvents"]
            for field in (*event, *event["args"])
        }

    old, new = json.loads((release / "trace.json").read_text()), runs.trace(tmp_path)
    assert fields(old) <= fields(new)
    assert new["otherData"] | {"written_by": ""} == old["otherData"] | {"written_by": ""}


def read_signature(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None"))


ONCE_REFUSED = {"popart.OpDefinition", "popart.getSupportedOperationsDefinition"}
"""They raised an error for any arguments, so no call of them can break."""


def test_every_name_is_there_and_takes_the_same_calls(release):
    broken = []
    for line in (release / "names.txt").read_text().splitlines():
        path, _, old = line.partition(" ")
        try:
            new = surface.signature(surface.find(path))
        except AttributeError:
            broken.append(f"{path} is gone")
            continue
        if path in ONCE_REFUSED:
            continue
        if old and (new is None or list(surface.broken_calls(read_signature(old), new))):
            broken.append(f"{line} is now {new}")
    assert broken == []


def test_every_flag_is_there(release):
    for line in (release / "flags.txt").read_text().splitlines():
        command, flags = line.split(": ")
        assert set(flags.split()) <= surface.flags(command), command


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("(a, b=1, d=0, *, c=2, e=0)", []),
        ("(a=0, b=1, c=2)", []),
        ("(a, d=0, b=1, *, c=2)", ["b"]),
        ("(a, b=3, *, c=2)", ["b"]),
        ("(a, *, b=1, c=2)", ["b"]),
        ("(a, b=1, *, d)", ["c", "d"]),
    ],
)
def test_changes_that_break_calls_are_found(new, broken):
    old = read_signature("(a, b=1, *, c=2)")
    assert list(surface.broken_calls(old, read_signature(new))) == broken
