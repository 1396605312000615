"""The ways to do a workload. Each imports its libraries only when it is chosen."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.sides.side import Side
from benchmarks.workload import Workload


@dataclass(frozen=True)
class Recipe:
    module: str
    """In this package. Its ``prepare(workload, device, **options)`` does what is not timed."""
    options: dict[str, object]
    one_batch: bool = False
    compiles: bool = True
    slack: float = 0.0
    """Error that is allowed for a lower precision than the workload's."""

    def prepare(self, workload: Workload, device: str) -> Callable[[], Side]:
        module = __import__(f"{__name__}.{self.module}", fromlist=["prepare"])
        workload = workload.as_one_batch() if self.one_batch else workload
        return module.prepare(workload, device, **self.options)


RECIPES = {
    "Tremula": Recipe("with_poptorch", {"default": True}, compiles=False),
    "Tremula, compiled": Recipe("with_poptorch", {}),
    "Tremula, PyTorch API": Recipe("with_compile", {}, compiles=False),
    "Tremula, compiled, PyTorch API": Recipe("with_compile", {"backend": "inductor"}),
    "Tremula, 16.16": Recipe("with_poptorch", {"half": True}, slack=0.2),
    "Tremula, PopART": Recipe("with_popart", {}),
    "Tremula, ONNX": Recipe("with_onnx_backend", {}, compiles=False),
    "eager": Recipe("with_torch", {}, compiles=False),
    "eager, channels first": Recipe("with_torch", {"channels_last": False}, compiles=False),
    "eager, one batch": Recipe("with_torch", {}, one_batch=True, compiles=False),
    "torch.compile": Recipe("with_torch", {"compiled": True}),
    "torch.compile, one batch": Recipe("with_torch", {"compiled": True}, one_batch=True),
    "JAX": Recipe("with_jax", {}),
    "JAX, one batch": Recipe("with_jax", {}, one_batch=True),
    "ONNX Runtime": Recipe("with_onnxruntime", {}, compiles=False),
}
