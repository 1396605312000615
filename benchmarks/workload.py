"""A piece of work that every side does alike: a model, its data and its optimiser."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM, BETAS, EPS, DECAY = 0.9, (0.9, 0.999), 1e-6, 0.01
IGNORED = -100

Batch = tuple[Tensor, Tensor]


def numbers(shape: tuple[int, ...], vocabulary: int) -> Batch:
    return torch.randn(shape), torch.randint(10, shape[:1])


def tokens(shape: tuple[int, ...], vocabulary: int) -> Batch:
    return torch.randint(vocabulary, shape), torch.randint(2, shape[:1])


def text(shape: tuple[int, ...], vocabulary: int) -> Batch:
    words = torch.randint(vocabulary, shape)
    return words, words.clone()


def masked_text(shape: tuple[int, ...], vocabulary: int) -> Batch:
    """15% of the words are hidden, and only those have labels."""
    words, hidden = torch.randint(vocabulary, shape), torch.rand(shape) < 0.15
    return words.masked_fill(hidden, 103), words.masked_fill(~hidden, IGNORED)


def _remove_dropout(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Dropout) or type(layer).__name__ == "StochasticDepth":
            layer.p = 0.0


def _remove_kinks(model: nn.Module) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.ReLU | nn.ReLU6):
            model.set_submodule(name, nn.SiLU())
        elif isinstance(layer, nn.MaxPool2d):
            model.set_submodule(name, nn.AvgPool2d(layer.kernel_size, layer.stride, layer.padding))


@dataclass(frozen=True)
class Workload:
    title: str
    build: Callable[..., nn.Module] | None
    """Takes ``sizes``. None for a model that is downloaded."""
    sample: tuple[int, ...]
    micro_batch: int
    sides: tuple[str, ...] = ("Tremula", "eager", "torch.compile")
    """The first is ours."""
    sizes: Mapping[str, Any] = field(default_factory=dict)
    draw: Callable[[tuple[int, ...], int], Batch] = numbers
    family: str = ""
    """Names the model for the sides that do not take it from PyTorch."""
    accumulation: int = 1
    iterations: int = 1
    optimizer: str | None = "momentum"
    """``sgd``, ``momentum``, ``adamw``, ``lamb`` (with no bias correction), or None to infer."""
    rate: float = 0.01
    stages: int = 1
    repeats: int = 1
    """Calls in one timing, for work that is too short to time alone."""
    distinct_batches: int = 1
    """For work whose speed depends on the data: calls take this many batches in turn."""
    whole_step: bool = False
    """``torch.compile`` takes in the optimiser too, which pays where a step is short."""
    bfloat16: bool = False
    dropout: bool = False
    """Whether the model draws random numbers."""
    kinks: bool = False
    """Whether it has ReLU, max pooling or the like."""
    calm: bool = False
    """Turns its random numbers off."""
    smooth: bool = False
    """Replaces its kinks by smooth functions."""

    def model(self) -> nn.Module:
        assert self.build is not None
        torch.manual_seed(0)
        model = self.build(**self.sizes).train(self.optimizer is not None)
        if self.calm:
            _remove_dropout(model)
        if self.smooth:
            _remove_kinks(model)
        return model

    def data(self, number: int = 0) -> Batch:
        """One call's inputs and labels."""
        torch.manual_seed(1 + number)
        shape = (self.iterations * self.accumulation * self.micro_batch, *self.sample)
        return self.draw(shape, self.sizes.get("vocabulary", 30522))

    def batches(self) -> list[Batch]:
        return [self.data(number) for number in range(self.distinct_batches)]

    def as_one_batch(self) -> "Workload":
        return replace(self, micro_batch=self.micro_batch * self.accumulation, accumulation=1)

    def resized(self, **sizes: Any) -> "Workload":
        """With other values for those of ``sizes`` that the model has."""
        return replace(self, sizes={name: sizes.get(name, old) for name, old in self.sizes.items()})

    def obstacle(self, device: str) -> str | None:
        """Why this machine cannot measure the work fairly."""
        features = torch.cpu.get_capabilities()
        native = features.get("amx_bf16") or features.get("avx512_bf16")
        if self.bfloat16 and device == "cpu" and not native:
            return "the processor has neither AMX nor AVX512-BF16"
        return None
