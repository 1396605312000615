"""``tremula run`` and ``poprun --compat``. Most programs here start without PyTorch."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.test_programs.support import TREMULA, run, write

MAKEFILE = "build/ops.so: ops.cpp\n\t$(CXX) ops.cpp -shared {} -o build/ops.so\n"

LOADER = """
import ctypes, os, pathlib
path = "ops/build/ops.so"
print(os.path.exists(path), os.path.isfile(path), pathlib.Path(path).exists(), flush=True)
assert pathlib.Path(path).is_file() == os.path.exists(path)
library = ctypes.cdll.LoadLibrary(path)
assert isinstance(ctypes.CDLL(pathlib.Path(path).absolute()), ctypes.CDLL) and repr(library)
try:
    library.launch
except AttributeError as error:
    print(error)
"""


def test_the_program_keeps_its_arguments_input_folder_and_status(tmp_path):
    write(tmp_path / "app" / "neighbour.py", "NAME = 'neighbour'")
    write(
        tmp_path / "app" / "main.py",
        """
        import os, pickle, sys, neighbour
        print(__name__, neighbour.NAME, sys.argv, input(), "torch" in sys.modules)
        assert pickle.loads(pickle.dumps(os.path.exists))(sys.argv[0])
        sys.exit(7)
        """,
    )
    done = run(*TREMULA, "run", "app/main.py", "--help", "--", "$a 'b'", input="typed")
    assert (done.returncode, done.stderr) == (7, "")
    arguments = ["app/main.py", "--help", "--", "$a 'b'"]
    assert done.stdout == f"__main__ neighbour {arguments} typed False\n"

    write(tmp_path / "killed.py", "import os; os.kill(os.getpid(), 15)")
    assert run(*TREMULA, "run", "-m", "killed").returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "COMMAND"),
        (["walk"], "invalid choice"),
        (["run"], "tremula run train.py"),
        (["run", "python3", "train.py"], "no file 'python3'"),
        (["run", "--fast", "train.py"], "--fast"),
    ],
)
def test_a_wrong_command_line_is_refused(words, message):
    done = run(*TREMULA, *words)
    assert done.returncode == 2
    assert message in done.stderr and "Traceback" not in done.stderr


def test_a_library_that_would_link_to_poplar_is_skipped_with_one_notice(tmp_path):
    write(tmp_path / "ops" / "Makefile", MAKEFILE.format("-lpopart"))
    write(tmp_path / "load.py", LOADER)
    done = run(*TREMULA, "run", "load.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("True True True\n")
    assert "was skipped, so it has no function 'launch'" in done.stdout
    assert done.stderr.count("tremula: skipped") == done.stderr.count("build/ops.so") == 1
    assert not (tmp_path / "ops" / "build").exists()

    plain = run(sys.executable, "load.py")
    assert plain.stdout == "False False False\n" and "OSError" in plain.stderr


@pytest.mark.parametrize("rules", [MAKEFILE.format("-lm"), "other_ops.so:\n\tc++ -lpoplar\n", ""])
def test_other_missing_libraries_still_fail(tmp_path, rules):
    write(tmp_path / "ops" / "Makefile", rules)
    write(tmp_path / "load.py", LOADER)
    done = run(*TREMULA, "run", "load.py")
    assert done.stdout == "False False False\n"
    assert "OSError" in done.stderr and "tremula:" not in done.stderr


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="links ELF files")
def test_a_built_library_is_skipped_only_if_poplar_is_what_it_lacks(tmp_path):
    def link(name, *libraries):
        flags = ["-shared", "-fPIC", "-L.", "-Wl,--no-as-needed", *libraries]
        subprocess.run(["cc", "answer.c", "-o", name, *flags], check=True)

    write(tmp_path / "answer.c", "int answer(void) { return 42; }")
    for name in ("popart", "other"):
        link(f"lib{name}.so")
        link(f"needs_{name}.so", f"-l{name}")
        os.remove(f"lib{name}.so")
    link("plain.so")
    write(
        tmp_path / "load.py",
        """
        import ctypes
        print(ctypes.CDLL("./plain.so").answer())
        ctypes.CDLL("./needs_popart.so")
        ctypes.CDLL("./needs_other.so")
        """,
    )
    done = run(*TREMULA, "run", "load.py")
    assert done.stdout == "42\n"
    assert "needs_popart.so, which needs Poplar" in done.stderr
    assert "OSError: libother.so" in done.stderr


def test_load_lib_builds_only_what_does_not_include_poplar(tmp_path):
    package = tmp_path / "examples_utils"
    write(package / "__init__.py", "from .load_lib_utils.load_lib_utils import load_lib")
    write(
        package / "load_lib_utils" / "load_lib_utils.py", "def load_lib(filepath): print(filepath)"
    )
    write(tmp_path / "pattern.cpp", "#include <popart/op.hpp>")
    write(tmp_path / "decoder.cpp", "#include <vector>")
    write(
        tmp_path / "main.py",
        """
        from examples_utils import load_lib
        for name in ("pattern.cpp", "decoder.cpp", "missing.cpp"):
            load_lib(filepath=name)
        """,
    )
    done = run(*TREMULA, "run", "main.py")
    assert done.stdout.split() == ["decoder.cpp", "missing.cpp"]
    assert "pattern.cpp, which needs Poplar" in done.stderr


def test_shell_scripts_children_and_another_sitecustomize_all_work(tmp_path, monkeypatch):
    write(tmp_path / "site" / "sitecustomize.py", "MARK = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    write(tmp_path / "ops" / "Makefile", MAKEFILE.format("-lpoplar"))
    write(tmp_path / "load.py", LOADER)
    write(
        tmp_path / "parent.py",
        """
        import os, sitecustomize, subprocess, sys
        print(sitecustomize.MARK, os.path.exists("ops/build/ops.so"), flush=True)
        subprocess.run([sys.executable, "load.py"], check=True)
        """,
    )
    write(tmp_path / "start.sh", '"$1" -m tremula.cli run parent.py')
    done = run(*TREMULA, "run", "start.sh", sys.executable)
    assert done.stdout.startswith("theirs True\nTrue True True\n"), done.stderr
    assert done.stderr.count("tremula: skipped") == 1


def test_checkpoints_may_hold_settings_but_still_no_functions(tmp_path):
    write(tmp_path / "ops" / "Makefile", MAKEFILE.format("-lpopart"))
    write(
        tmp_path / "resume.py",
        """
        import argparse, numpy, os, pickle, torch, transformers

        torch.ops.load_library("ops/build/ops.so")
        config = transformers.BertConfig(hidden_size=24)
        arguments = argparse.Namespace(rate=numpy.float64(0.5))
        torch.save({"config": config, "args": arguments}, "state.pt")
        state = torch.load("state.pt")
        print(state["config"].hidden_size, state["args"].rate)
        torch.save(os.getcwd, "function.pt")
        try:
            torch.load("function.pt")
        except pickle.UnpicklingError:
            print("refused")
        """,
    )
    done = run(*TREMULA, "run", "resume.py")
    assert done.stdout == "24 0.5\nrefused\n", done.stderr


def test_a_graph_data_set_reads_what_it_has_saved(tmp_path):
    """Slices were a defaultdict in the SDK's time, which PyTorch will not fill even if allowed."""
    pytest.importorskip("torch_geometric")
    write(
        tmp_path / "graphs.py",
        """
        import collections, torch
        from torch_geometric.data import Data, InMemoryDataset

        graphs = [Data(x=torch.ones(nodes, 1)) for nodes in (2, 3)]
        data, slices = InMemoryDataset.collate(graphs)
        torch.save((data, collections.defaultdict(dict, slices)), "data.pt")
        data, slices = torch.load("data.pt")
        print(data.num_nodes, type(slices).__name__, slices["x"].tolist())
        """,
    )
    done = run(*TREMULA, "run", "graphs.py")
    assert done.stdout == "5 defaultdict [0, 2, 5]\n", done.stderr


def test_a_sampler_may_pass_its_data_source_on_and_a_mask_may_be_bytes(tmp_path):
    write(
        tmp_path / "sample.py",
        """
        import torch
        from torch.utils.data import DataLoader, Sampler

        class Backwards(Sampler):
            def __init__(self, data):
                super().__init__(data)
                self.count = len(data)

            def __iter__(self):
                return reversed(range(self.count))

        print(*DataLoader("abc", None, sampler=Backwards("abc")))

        x, mask = torch.tensor([1.0, 2, 3], requires_grad=True), torch.tensor([2, 0, 1]).byte()
        y = x.masked_fill(mask, 7)
        (y.sum() + 5 * x.masked_select(mask).sum()).backward()
        z = torch.zeros(3).masked_scatter(mask, x.detach()).masked_fill(1 - mask.sign(), y[1])
        y[mask] = 0
        print(*(each.int().tolist() for each in (x.grad, y, z)))
        """,
    )
    done = run(*TREMULA, "run", "sample.py")
    assert done.stdout == "c b a\n[5, 1, 5] [0, 2, 0] [1, 2, 2]\n", done.stderr
    assert "kernel" not in done.stderr


def test_horovod_is_supplied_under_poprun_only_when_asked_for(tmp_path):
    write(
        tmp_path / "sum.py",
        """
        import horovod.torch as hvd
        import torch
        from horovod.torch import Sum

        hvd.init()
        print(hvd.rank(), hvd.allreduce(torch.tensor(hvd.rank() + 1), op=Sum).item())
        """,
    )
    poprun = (sys.executable, "-m", "tremula.poprun", "--num-instances=2", "--tag-output=no")
    done = run(*poprun, "--compat", sys.executable, "sum.py")
    assert sorted(done.stdout.splitlines()) == ["0 3", "1 3"], done.stderr
    assert "horovod.torch is supplied by popdist.horovod" in done.stderr
    assert "No module named 'horovod'" in run(*poprun, sys.executable, "sum.py").stderr


def test_poprun_gives_each_instance_a_folder_for_reports(tmp_path, monkeypatch):
    poprun = (sys.executable, "-m", "tremula.poprun", "--num-instances=2", "--tag-output=no")
    command = (*poprun, "--autoreport-dir", 'my "reports"', "printenv", "POPLAR_ENGINE_OPTIONS")
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"autoReport.all": "true"}')
    folders = (str(tmp_path / 'my "reports"' / f"instance-{number}") for number in range(2))
    assert [json.loads(line) for line in sorted(run(*command).stdout.splitlines())] == [
        {"autoReport.all": "true", "autoReport.directory": folder} for folder in folders
    ]
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "[]")
    assert "must be a JSON object" in run(*command).stderr
