"""``tremula check``."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch

import poptorch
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

options.from_json('{"deviceIterations": 2}')
options.from_json('{"deviceIteration": 2}')  # invalid: poptorch.Options.from_json. Invalid attribute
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

torch.ops.aten.add.Tensor, torch.ops.poptorch.internal_cast, torch.ops.torchvision.nms
torch.ops.aten.lstsq(x)  # missing: torch.ops.aten.lstsq
torch.ops.nobodys.cube.default(x)  # needs a function: torch.ops.nobodys.cube
"""

EXTENSIONS = """
import torch
if TYPE_CHECKING:  #: These need not be installed.
    import torch_scatter, torchvision
    from torch_cluster import fps, grid_cluster, knn_graph

    class Layer(Base):
        def forward(self, x, index):
            torch_scatter.scatter_max(x, index, 0, None, 4), torch_scatter.scatter(x, index, dim_size=4)
            torch_scatter.scatter_add(x, index, 0)  # cannot be captured: torch_scatter.scatter_add. The size of its result depends on values. Pass dim_size.
            torch_scatter.segment_csr(x, index)  # cannot be captured: torch_scatter.segment_csr
            grid_cluster(x, self.size), torch.ops.pyg.spline_basis(x)
            knn_graph(x, 3)  # cannot be captured: torch_cluster.knn_graph. Import poptorch_geometric
            fps(x)  # cannot be captured: torch_cluster.fps. Its compiled kernel reads tensor values. Call poptorch.fps.
            torch.ops.torch_sparse.spmm_sum(x)  # cannot be captured: torch.ops.torch_sparse.spmm_sum
            torchvision.ops.nms(x, x, 0.5)  # cannot be captured: torchvision.ops.nms
            return self.propagate(index, x=x)

        def message(self, x_j):
            return x_j.unique()  # cannot be captured: Tensor.unique

        def on_the_host(self, x):
            return fps(x).nonzero()
"""  # noqa: E501

MODEL = """
import poptorch, torch, torch.nn.functional as F

def chosen(x):
    return x.masked_select(x > 0)

class Model(torch.nn.Module):
    def forward(self, x, y):
        {}
        return x + 1
"""
DYNAMIC = [
    "x.nonzero()",
    "torch.argwhere(x)",
    "torch.ops.aten.nonzero.default(x)",
    "torch.where(x > 0)",
    "torch.unique(y)",
    "y.unique_consecutive()",
    "chosen(x)",
    "x[x > 0]",
    "keep = (x > 0) & (y != 1); x[~keep]",
    "x[y == 1] += 1",
    "F.one_hot(y)",
    "y.bincount()",
    "z = x.sum(); z.item()",
    "for z in x: z.tolist()",
    "if (x > 0).any(): x = -x",
]
STATIC = [
    "(y >= 0).nonzero()",
    "torch.where(x > 0, x, 0)",
    "torch.arange(x.shape[0]).nonzero()",
    "chosen(torch.ones(len(x)))",
    "x[torch.arange(x.size(0)) > 0]",
    "x[x > 0] = 0",
    "keep = x > 0; keep = y; x[keep]",
    "F.one_hot(y, 3), y.bincount(minlength=3), x.repeat_interleave(2)",
    "assert (y >= 0).all().item()",
    "if (y < 0).any(): raise ValueError(y.tolist())",
    "if not poptorch.isRunningOnIpu(): x.item()",
]


@pytest.mark.parametrize(
    ("program", "failing"),
    [(PROGRAM, 1), (SURROUNDINGS, 0), (EXTENSIONS, 0)],
    ids=["the SDK", "other libraries", "compiled extensions"],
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


@pytest.mark.parametrize("line", DYNAMIC + STATIC)
def test_it_foresees_what_capture_refuses(tremula, tmp_path, monkeypatch, line):
    monkeypatch.setenv("TREMULA_BACKEND", "direct")
    program = write(tmp_path / "model.py", MODEL.format(line))
    status, text = tremula("check", "model.py")
    assert (status, "cannot be captured" in text) == (0, line in DYNAMIC), text
    model = poptorch.inferenceModel(runpy.run_path(str(program))["Model"]())
    inputs = torch.ones(3), torch.arange(3)
    if line in DYNAMIC:
        with pytest.raises(poptorch.Error, match=r"value|must be specified"):
            model(*inputs)
    else:
        assert model(*inputs).shape == (3,)
    model.destroy()


def test_one_file_may_supply_the_operators_of_another(tremula, tmp_path):
    uses = "poptorch.custom_op([x], 'Cube', 'mine'), torch.ops.one.cube, torch.ops.whole.cube"
    write(tmp_path / "a.py", f"import poptorch, torch\n{uses}\ntorch.ops.one.square")
    assert "needs a function (4)" in tremula("check", ".")[1]
    supplies = "torch.library.custom_op('one::cube'), torch.library.Library('whole', 'DEF')"
    registers = "poptorch.registerCustomOp('Cube', 'mine')"
    write(tmp_path / "b.py", f"import poptorch, torch\n{supplies}\n{registers}")
    found = re.findall(r"needs a function: (\S+)", tremula("check", ".")[1])
    assert found == ["torch.ops.one.square."]
    write(tmp_path / "c.py", f"{EXTENSIONS}\nfrom poptorch_geometric.dataloader import DataLoader")
    assert "torch_cluster.knn_graph" not in tremula("check", "c.py")[1]


@pytest.mark.parametrize(
    ("name", "path"),
    [("ipu.conf", "."), ("ipu.conf", "ipu.conf"), ("ipu", "train.py"), ("ipu", ".")],
)
def test_each_bad_line_of_an_option_file_is_named(tremula, tmp_path, name, path):
    lines = [
        "# Settings",
        "deviceIterations(4)",
        "deviceIteration(4)",
        "",
        "Training.gradientAccumulation(0)",
        "setAvailableMemoryProportion({'IPU0': 0.3})",
        "replicationFactor(2",
        "randomSeed(open('ran', 'w'))",
    ]
    write(tmp_path / name, "\n".join(lines))
    write(tmp_path / "setup.cfg", "[metadata]\nname = mine")
    write(
        tmp_path / "train.py", f"x.logDir('a').loadFromFile(HERE / {name!r})\nx.loadFromFile(later)"
    )
    status, text = tremula("check", path)
    found = re.findall(r"(?m)^(\S+):(\d+): (\w+):", text)
    kinds = {"3": "invalid", "5": "invalid", "6": "hint", "7": "invalid", "8": "invalid"}
    assert (status, found) == (1, [(name, *each) for each in kinds.items()]), text
    assert "unexpected EOF" in text and not (tmp_path / "ran").exists()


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
