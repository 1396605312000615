"""The table of PopXL's names, and the C++ operators that ``tremula run`` supplies."""

import functools
import subprocess
import sys
from pathlib import Path

import popxl
from tests.test_programs.support import write
from tremula.sdk.popxl_names import ENTRIES

PROGRAM = """
import cppimport.import_hook
from addon import replicated_all_reduce_strided_binding as known
print(known.ReplicatedAllReduceStridedOp.createOpInGraph.__name__)
from addon import own_binding
"""


def test_every_row_names_something_that_the_manual_mentions():
    manual = (Path(__file__).parents[2] / "docs/popxl.md").read_text()
    for entry in ENTRIES:
        path = entry.name.split(".")[1:]
        functools.reduce(getattr, path, popxl)
        assert path[-1].removesuffix("_").removesuffix("_with_info") in manual


def test_run_supplies_known_operators_and_refuses_others(tmp_path):
    write(tmp_path / "addon/__init__.py", "")
    for name in ("replicated_all_reduce_strided_binding", "own_binding"):
        write(tmp_path / f"addon/{name}.cpp", "#include <popart/op.hpp>")
    command = [sys.executable, "-m", "tremula.cli", "run", write(tmp_path / "main.py", PROGRAM)]
    job = subprocess.run(command, capture_output=True, text=True, check=False)
    assert job.stdout == "create\n", job.stderr
    assert "addon.own_binding is a C++ operator" in job.stderr
