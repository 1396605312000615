"""Releases of PyTorch other than the newest that is supported."""

import ast
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import poptorch
from tremula._torch import inductor, versions

NEWER = """
import torch

torch.__version__ = "3.0.0"
del torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
"""
PROGRAM = """
import warnings
import torch

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", UserWarning)
    import poptorch

    options = poptorch.Options()
    options.Tremula.backend("inductor")
    for _ in range(2):
        model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
        compiled = poptorch.inferenceModel(model, options)
        torch.testing.assert_close(compiled(x), model(x))
        assert compiled.summary().backend == "direct"
print(*(each.message for each in caught), sep="\\n")
"""


def test_a_newer_release_warns_once_and_runs_direct_if_a_name_has_moved(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NEWER)  # For the process that compiles, too.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("supports PyTorch 2.11 to 2.14, and this is 3.0.0") == 1
    assert done.stdout.count("has no torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors") == 1
    assert len(done.stdout.splitlines()) == 2


def torch_names(tree):
    """Every dotted name of PyTorch's that a module imports or spells out."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "torch":
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            name = re.sub(r"^aten\.", "torch.ops.aten.", ast.unparse(node))
            if re.fullmatch(r"torch[.\w]+", name):
                yield name


def test_this_release_has_every_name_that_the_source_uses():
    missing = set()
    for path in Path(poptorch.__file__).parents[1].glob("**/*.py"):
        for name in set(torch_names(ast.parse(path.read_text()))):
            try:
                pkgutil.resolve_name(name)
            except (AttributeError, ImportError):
                missing.add(name)
    assert missing == set()
    with versions.compiling():  # It raises if a name for compiled code has moved.
        assert inductor.to_handles


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_inductor_rounds_a_cast_to_half(device, tmp_path):
    """With a GPU's settings, which have Inductor's own rewrites on."""

    def errors(x):
        return [x - x.half().float(), x - x.bfloat16().float()]

    x = torch.randn(37, device=device)
    examples = inductor.fake_examples(lambda: [torch.empty(37, device=device)])
    module = make_fx(errors)(x)
    for node in module.graph.nodes:
        node.meta = {}
    inductor.save_artifact(module, examples, tmp_path / "code")
    compiled = inductor.load_artifact(tmp_path / "code")
    torch.testing.assert_close(list(compiled(x)), errors(x), rtol=0, atol=0)
