"""What was asked of ``compile``, checked."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tremula._compile.structure import loss_in
from tremula.errors import user_source
from tremula.plan import Tuning
from tremula.runtime import launch


@dataclass(frozen=True)
class Settings:
    function: Callable[..., Any]
    optimizer: torch.optim.Optimizer | None
    accumulation: int
    clip_norm: float | None
    gradients: bool
    iterations: int
    replicas: int
    shard: bool
    stages: tuple[nn.Module, ...]
    recompute: bool
    precision: torch.dtype | None
    tuning: Tuning
    strict: bool

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"loss_fn must be a module or a function, not {self.function!r}.")
        if not isinstance(self.optimizer, torch.optim.Optimizer | None):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {self.optimizer!r}.")
        if not all(isinstance(stage, nn.Module) for stage in self.stages):
            raise TypeError("stages must list the modules at which new stages begin.")
        for name in ("accumulation", "iterations", "replicas"):
            if type(count := getattr(self, name)) is not int or count < 1:
                raise ValueError(f"{name} must be a positive integer, not {count!r}.")
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise ValueError(f"clip_norm must be positive, or None, not {self.clip_norm!r}.")
        if self.precision not in (None, torch.bfloat16, torch.float16):
            raise ValueError(
                f"precision must be torch.bfloat16, torch.float16 or None, not {self.precision!r}."
            )
        if self.optimizer is not None and self.gradients:
            raise ValueError("gradients=True leaves the update to you, so pass no optimiser.")
        if self.optimizer is None and (self.clip_norm or self.iterations * self.replicas > 1):
            raise ValueError("clip_norm, iterations and replicas need an optimiser.")
        if self.replicas % self.place[1]:
            raise ValueError(
                f"{self.replicas} replicas cannot be shared among {self.place[1]} processes."
            )
        if self.shard and self.place[1] == 1:
            raise ValueError(
                "shard=True shares the optimiser's state out among processes. Start several with "
                "torchrun or poprun, and pass replicas."
            )
        if self.optimizer is None and self.recompute and not self.gradients:
            raise ValueError("recompute needs a backward pass: pass an optimiser.")

    @cached_property
    def source(self) -> str | None:
        """The function's first line."""
        function = self.function.forward if isinstance(self.function, nn.Module) else self.function
        code = getattr(inspect.unwrap(function), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else user_source()

    @cached_property
    def place(self) -> tuple[int, int]:
        """This process's index among those that hold replicas, and how many they are."""
        if self.replicas == 1:
            return 0, 1
        if dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        return launch.current().index, launch.current().count

    @cached_property
    def local_replicas(self) -> int:
        return self.replicas // self.place[1]

    def call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.precision is None:
            return self.function(*args, **kwargs)
        on_gpu = torch.cuda.is_available()
        with (
            torch.autocast("cpu", self.precision),
            torch.autocast("cuda", self.precision, enabled=on_gpu),
        ):
            return self.function(*args, **kwargs)

    def loss_of(self, result: Any, error: type[Exception] = ValueError) -> Tensor:
        loss = loss_in(result)
        if isinstance(loss, Tensor) and loss.numel() == 1:
            return loss
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise error(
            "The function must return a loss of one element: alone, first in a tuple, or under "
            f"the name 'loss'. In its place is {found}."
        )
