"""The kernels compile for real GPUs, which needs none: Triton brings NVIDIA's assembler."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tremula.kernels.attention import Settings

triton = pytest.importorskip("triton")
LEAST_SHARED_MEMORY = 99 * 1024
"""For a block, on any GPU from Ampere on."""


@pytest.mark.parametrize(
    ("capability", "dtype", "depth"), [(90, torch.bfloat16, 64), (80, torch.float32, 128)]
)
def test_kernels_compile_and_fit(capability, dtype, depth, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    from tremula.kernels.cuda import triton_attention, triton_losses

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: -capability,  # Triton keeps kernels by device.
        get_current_stream=lambda _: 0,
    )
    built, run = [], triton.JITFunction.run
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *a, **k: built.append(run(*a, **k | {"warmup": True}))
    )
    x, statistics = torch.empty(1, 2, 4, 128, depth, dtype=dtype), torch.empty(1, 2, 4, 128, 2)
    scores = torch.empty(1, 2, 4, 128, 128)
    operands = (x, x, x, scores, scores.bool(), torch.zeros(1).long(), *Settings(0.1, causal=True))
    triton_attention.forward((x, statistics), *operands)
    triton_attention.backward((x, x, x, scores), x, x, statistics, True, *operands)
    triton_losses.to_slopes(x[0, 0, 0], torch.zeros(128).long(), torch.empty(128), -100, 50)
    assert len(built) == 4 and all(kernel.asm["cubin"] for kernel in built)
    assert max(kernel.metadata.shared for kernel in built) <= LEAST_SHARED_MEMORY


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real compiler runs in other tests")
def test_a_whole_step_becomes_triton_code_that_still_rounds(fake_gpu):
    command = [sys.executable, "-m", "tests.test_cuda.triton_code"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"= torch\.ops\.([\w.]+)\.default\(", done.stdout)) == {
        "tremula_kernels.attention",
        "tremula_kernels.padded_output_loss",
    }
    # Stochastic rounding subtracts the nearest half from the exact number.
    rounding = (
        r"(\w+) = (\w+)\.to\(tl\.float16\)\n\s+\w+ = \1\.to\(tl\.float32\)\n(?:.*\n){,8}.* = \2 - "
    )
    assert re.search(rounding, done.stdout)
