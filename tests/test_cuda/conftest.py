import dataclasses
import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.test_cuda.fakes import differentiate
from tremula import toolchain
from tremula.kernels import choice, losses
from tremula.kernels.cuda import attention, checked, output_layer

CHECKED = (attention.FORWARD, attention.BACKWARD, output_layer.CHECKED)


@pytest.fixture
def interpreter(monkeypatch):
    """The CPU takes the GPU's rows, and Triton's interpreter runs them."""
    triton = pytest.importorskip("triton", "3.8")  # Its interpreter once failed with NumPy 2.4.
    from triton.runtime.interpreter import InterpretedFunction

    # TRITON_INTERPRET would do this, but only if nothing had imported Triton yet.
    interpreted = {}

    def interpret(kernel):
        return interpreted.setdefault(kernel.fn, InterpretedFunction(kernel.fn))

    monkeypatch.setattr(triton.JITFunction, "run", lambda f, *a, **k: interpret(f).run(*a, **k))
    monkeypatch.setattr(triton.JITFunction, "__call__", lambda f, *a, **k: interpret(f)(*a, **k))
    monkeypatch.setattr(checked, "takes_triton", lambda x: not x.is_meta)
    rows = [dataclasses.replace(row, device="cpu") for row in choice.ROWS if row.device == "cuda"]
    monkeypatch.setattr(choice, "ROWS", rows)


@pytest.fixture(params=["interpreted", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """Where the GPU's rows run. A row that falls back fails the test, by its warning."""
    if request.param == "interpreted":
        request.getfixturevalue("interpreter")
    name = "cuda" if request.param == "cuda" else "cpu"
    monkeypatch.setenv("TREMULA_DEVICE", name)
    return torch.device(name)


@pytest.fixture(autouse=True)
def every_match_is_taken_and_checked(monkeypatch):
    monkeypatch.setattr(choice, "_LEAST_SAVING", -math.inf)
    monkeypatch.setattr(losses, "_LEAST_GPU_CLASSES", 1)
    monkeypatch.setattr(toolchain, "_warned", set())
    for each in CHECKED:
        monkeypatch.setattr(each, "verdicts", {})


@pytest.fixture
def fake_gpu(monkeypatch):
    """For steps that are traced, but never run."""
    if not torch.backends.cuda.is_built():
        pytest.skip("fake CUDA tensors need a CUDA build of PyTorch")
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.autograd, "grad", differentiate)
        with FakeTensorMode():  # Its first use gives PyTorch a pretended GPU.
            pass
    return torch.device("cuda", 0)
