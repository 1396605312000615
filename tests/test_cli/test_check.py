"""``tremula check``."""

import json
import re
from pathlib import Path

import pytest

from tests.test_programs.support import write

# A comment gives what must be found on its line.
PROGRAM = """
import horovod.torch as hvd  # needs tremula run: horovod.torch
import pva  # impossible: pva
import popxl.ops as ops, popxl
import popxl_addons.layers  # needs tremula run: popxl_addons
import popart, poptorch as pt
import popdist.poptorch
from poptorch import nop as nothing  # hint: poptorch.nop
from poptorch import trainingModle  # unknown: poptorch.trainingModle. There is no such name here. Is it trainingModel?
from .poptorch import mine

open("ran", "w")
options = pt.Options().deviceIterations(2)
options.Training.gradientAccumulation(4).setConvolutionDithering(True)  # hint: poptorch.Options.Training.setConvolutionDithering
options.deviceIteration(2)  # unknown: poptorch.Options.deviceIteration
options._Popart.set("autoRecomputation", int(popart.RecomputationType.Pipeline))
options._Popart.set("constantWeights", True)  # hint: poptorch.Options.Popart.set('constantWeights')
options._Popart.set(key="customCodelets", value=[])  # impossible: poptorch.Options.Popart.set('customCodelets'). Codelets
options._Popart.set("outlineTreshold", 1)  # unknown: poptorch.Options.Popart.set('outlineTreshold'). There is no such name here. Is it outlineThreshold?
options.outputMode(pt.OutputMode.Last)  # unknown: poptorch.OutputMode.Last
popdist.poptorch.Options().logDir("logs")  # hint: poptorch.Options.logDir
hvd.allreduce_async(1)  # unknown: popdist.horovod.allreduce_async
pt.DataLoader(options, []).options.clone()
text = "pt.nop(x)"

settings = popart.SessionOptions()
settings.constantWeights = False
settings.enableOutlining = False  # hint: popart.SessionOptions.enableOutlining
settings.enablePipeline = True  # unknown: popart.SessionOptions.enablePipeline
popart.TrainingSession().getIr()  # impossible: popart.TrainingSession.getIr

ops.matmul(popxl.Ir().main_graph.inputs[0], ops.collectives.replicated_all_gather(x))
ops.matmull(x, x)  # unknown: popxl.ops.matmull. There is no such name here.
popxl.transforms.merge_exchange()  # hint: popxl.transforms.merge_exchange

def plan(op: popart._internal.ir.Op):
    op.setConvOptions(op.getConvOptions())
    op.getSource()  # unknown: popart._internal.ir.Op.getSource

class Trainer:
    def cycles(self):
        self.model.my_own_method()
        return self.model.cycleCount()  # impossible: poptorch.PoplarExecutor.cycleCount. Use getComputeLatency()

    def __init__(self, model):
        self.model = pt.trainingModel(model, options)

def configure(unannotated, annotated: pt.Options, pt):
    unannotated.setAvailableMemoryProportion({})  # hint: poptorch.Options.setAvailableMemoryProportion
    annotated.missing()  # unknown: poptorch.Options.missing
    pt.anything()

pt.custom_op([x], "LeakyRelu", "custom.ops", 1, [x])
pt.custom_op([x], "Square", "mine", 1, [x])
pt.custom_op([x], "Cube", domain="mine")  # needs a function: poptorch.custom_op('Cube', 'mine')

@pt.registerCustomOp("Square", "mine")
def square(x): ...
"""  # noqa: E501

SURROUNDINGS = """
import ctypes, collections, numpy as np, torch
import no_such_package.part  # missing: no_such_package. It is not installed.
from no_such_package import again
from torch._six import inf  # missing: torch._six. torch 2.
from torch.nn.functional import relu
import torch.utils.benchmark, helper
from . import sibling
try:
    import an_optional_package
except ImportError:
    pass
if torch.__version__ < "2":
    torch.solve

np.zeros(2, np.float).sum()  # missing: numpy.float. numpy
isinstance({}, collections.Mapping)  # missing: collections.Mapping. collections of Python 3.
np.my_own = torch.Tensor.anything, torch.ops.anything, torch.backends.cudnn.benchmark
ctypes.CDLL("libc.so.6")
ctypes.cdll.LoadLibrary("./custom_ops.so")  # needs tremula run: ctypes.cdll.LoadLibrary
torch.load("state.pt")["epoch"]  # needs tremula run: torch.load
torch.load("state.pt", weights_only=True)

def shadow(relu):
    relu.anything
"""


@pytest.mark.parametrize(
    ("program", "failing"), [(PROGRAM, 1), (SURROUNDINGS, 0)], ids=["the SDK", "other libraries"]
)
def test_each_name_is_found_on_its_line_and_nothing_runs(tremula, tmp_path, program, failing):
    write(tmp_path / "helper.py", 'open("ran", "w")')
    lines = write(tmp_path / "train.py", program).read_text().splitlines()
    expected = [
        f"train.py:{number}: {line.partition('  # ')[2]}"
        for number, line in enumerate(lines, 1)
        if "  # " in line
    ]
    status, text = tremula("check", "train.py")
    found = text.splitlines()[:-1]
    assert [line[: len(start)] for line, start in zip(found, expected, strict=False)] == expected
    assert (status, len(found)) == (failing, len(expected))
    assert not (tmp_path / "ran").exists()


def test_hints_pass_and_differences_show_on_request(tremula, tmp_path):
    write(tmp_path / "a.py", "from poptorch import *\nnop(1)\nfor_loop(2, f, [])")
    status, text = tremula("check", "a.py")
    assert status == 0 and text.endswith("1 of 1 files read: hint (1).\n")
    assert "a.py:3: note: poptorch.for_loop" in tremula("check", "--all", "a.py")[1]


def test_notebooks_give_the_cell(tremula, tmp_path):
    cells = [
        {"cell_type": "markdown", "source": ["import pva"]},
        {"cell_type": "code", "source": ["%pip install \\\n", "  poptorch\n", "import poptorch"]},
        {"cell_type": "code", "source": "%%bash\nfor x in *; do :; done"},
        {"cell_type": "code", "source": "if 1:\n    !ls\npoptorch.nop(1)"},
    ]
    write(tmp_path / "a.ipynb", json.dumps({"cells": cells}))
    status, text = tremula("check", ".")
    assert status == 0 and text.startswith("a.ipynb:cell 4:3: hint: poptorch.nop")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bad.py", b"print 'two'"),
        ("bad.py", b"\xff\x00"),
        ("bad.py", b"x" + b".y" * 100_000),
        ("bad.py", b"-" * 100_000 + b"1"),
        ("bad.ipynb", b"[]"),
        ("bad.ipynb", b"{"),
    ],
    ids=["syntax", "binary", "long", "deep", "no cells", "cut short"],
)
def test_an_unreadable_file_does_not_hide_the_others(tremula, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "old.py").write_bytes(b"# coding: latin-1\r\nimport pva  # caf\xe9\r\n")
    write(tmp_path / "env" / "pyvenv.cfg", "")
    for folder in ("env", ".git"):
        write(tmp_path / folder / "skipped.py", "import pva")
    status, text = tremula("check", ".")
    assert status == 2 and f"{name}: cannot be read" in text
    assert re.findall(r"(\S+) impossible: pva", text) == ["old.py:2:"]


@pytest.mark.parametrize(("path", "message"), [("missing", "no file or folder"), (".", "no .py")])
def test_nothing_to_read_is_an_error(tremula, path, message):
    status, text = tremula("check", path)
    assert status == 2 and message in text


def test_the_projects_own_examples_pass(tremula):
    status, text = tremula("check", str(Path(__file__).parents[2] / "examples"))
    assert status == 0, text
