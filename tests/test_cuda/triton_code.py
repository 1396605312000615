"""Prints the code that Inductor writes for a training step on an H100, which need not exist.

It is a program of its own, because Inductor remembers the devices that it has seen.
"""

import math
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from torch import nn
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget

from tests.test_cuda.fakes import differentiate
from tests.test_engine.oracle import OPTIMIZERS, Run
from tests.test_engine.steps import built
from tremula._torch import inductor
from tremula.backends.inductor import Compilation
from tremula.kernels import choice

H100 = SimpleNamespace(
    **{"name": "H100", "gcnArchName": "H100", "major": 9, "minor": 0, "warp_size": 32},
    **{"multi_processor_count": 132, "regs_per_multiprocessor": 2**16, "total_memory": 80 << 30},
    **{"max_threads_per_multi_processor": 2048, "max_threads_per_block": 1024},
    **{"L2_cache_size": 50 << 20, "shared_memory_per_block_optin": 227 << 10},
)


class LanguageModel(nn.Linear):
    def data(self, samples):
        return torch.randn(samples, 8, 16), torch.randint(5001, (samples, 8))

    def forward(self, x, labels):
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True)
        return F.cross_entropy(super().forward(x).float().flatten(0, 1), labels.flatten())


def pretend():
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    )
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        owner.get_device_properties, owner.current_device = lambda *_: H100, lambda: 0
    torch.cuda._lazy_init, CudaInterface.is_available = lambda: None, lambda: True
    has_triton.cache_clear()
    config.joint_graph_constant_folding = False  # It computes on the device.
    config.compile_threads = 1
    GraphLowering.compile_to_module = inductor._stop_at_code


if __name__ == "__main__":
    choice._LEAST_SAVING = -math.inf
    model, run = LanguageModel(16, 5001, bias=False).half(), Run(OPTIMIZERS["adam"], accumulation=1)
    with mock.patch.object(torch.autograd, "grad", differentiate):
        step = built(model, [torch.device("cuda", 0)], run, stochastic_rounding=True)
    job = Compilation.of(step.routines[0], None)._job()
    pretend()
    try:
        inductor.save_artifact(*job, Path("never written"))
    except inductor._Generated as generated:
        print(generated.args[0])
