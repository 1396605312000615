"""The work that every side does."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks import models

MOMENTUM, BETAS, EPS, DECAY = 0.9, (0.9, 0.999), 1e-6, 0.01


@dataclass(frozen=True)
class Workload:
    title: str
    sides: tuple[str, ...]
    """The first is ours, and the second gives the result that all must agree with."""
    family: str
    build: Callable[[], models.Classifier] | None
    """None for a model that is downloaded."""
    sample: tuple[int, ...]
    micro_batch: int
    accumulation: int = 1
    iterations: int = 1
    optimizer: str | None = "sgd"
    """``sgd`` has momentum; ``lamb`` has decay and no bias correction; None is inference."""
    rate: float = 0.01
    stages: int = 1
    repeats: int = 1
    """Calls in one timing, for work that is too short to time alone."""
    tolerance: float = 0.02

    def model(self) -> models.Classifier:
        assert self.build is not None
        torch.manual_seed(0)
        return self.build().train(self.optimizer is not None)

    def data(self) -> tuple[Tensor, Tensor]:
        """One call's inputs and labels."""
        torch.manual_seed(1)
        shape = (self.iterations * self.accumulation * self.micro_batch, *self.sample)
        if self.family in ("bert", "minilm"):
            return torch.randint(models.BertMini.VOCABULARY, shape), torch.randint(2, shape[:1])
        return torch.randn(shape), torch.randint(10, shape[:1])

    def as_one_batch(self) -> "Workload":
        return replace(self, micro_batch=self.micro_batch * self.accumulation, accumulation=1)


_OURS = ("Tremula", "eager", "Tremula, direct")
_PEERS = ("torch.compile", "JAX")
_BY_HAND = ("eager, one batch", "torch.compile, one batch", "JAX, one batch")


def _onnx(family: str, batch: int) -> Workload:
    name, sample = ("ResNet-18", (3, 224, 224)) if family == "resnet" else ("MiniLM", (128,))
    return Workload(
        f"ONNX inference, {name}, batch {batch}",
        ("Tremula, PopART", "ONNX Runtime"),
        family,
        (lambda: models.resnet18(group_norm=False, classes=1000)) if family == "resnet" else None,
        sample,
        batch,
        optimizer=None,
        repeats=8 if batch == 1 else 1,
        tolerance=1e-4,
    )


WORKLOADS = {
    "mlp": Workload(
        "MLP 32-64-10, batch 8, 1,000 iterations",
        (*_OURS, *_PEERS),
        "mlp",
        lambda: models.mlp(32, 64, 10),
        (32,),
        micro_batch=8,
        iterations=1000,
        rate=0.001,
    ),
    "resnet": Workload(
        "ResNet-18, group norm, 2 x 16",
        (*_OURS, "Tremula, 16.16", "eager, channels first", *_PEERS, *_BY_HAND),
        "resnet",
        lambda: models.resnet18(group_norm=True),
        (3, 32, 32),
        micro_batch=2,
        accumulation=16,
        tolerance=0.05,
    ),
    "bert": Workload(
        "BERT-mini, LAMB, 2 x 16, 4 stages",
        (*_OURS, "Tremula, PopART", *_PEERS, *_BY_HAND),
        "bert",
        lambda: models.Classifier(models.BertMini()),
        (128,),
        micro_batch=2,
        accumulation=16,
        optimizer="lamb",
        rate=0.001,
        stages=4,
    ),
    "batchnorm": Workload(
        "ResNet-18, BatchNorm, batch 64",
        (*_OURS, "eager, channels first", "torch.compile"),
        "resnet",
        lambda: models.resnet18(group_norm=False),
        (3, 32, 32),
        micro_batch=64,
        tolerance=0.15,  # BatchNorm of 1x1 maps magnifies rounding, in every side.
    ),
    **{
        f"onnx-{family}-{batch}": _onnx(family, batch)
        for family in ("resnet", "minilm")
        for batch in (1, 16)
    },
    "call": Workload(
        "One inference call of the MLP",
        (*_OURS, "torch.compile"),
        "mlp",
        lambda: models.mlp(32, 64, 10),
        (32,),
        micro_batch=8,
        optimizer=None,
        repeats=1000,
        tolerance=1e-4,
    ),
}
