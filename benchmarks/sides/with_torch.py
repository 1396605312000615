"""PyTorch, eager with its fused optimisers, or with the whole step under ``torch.compile``."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.sides.side import Changes, Side
from benchmarks.workload import BETAS, DECAY, EPS, MOMENTUM, Workload

Update = Callable[[Sequence[Tensor]], None]
Step = Callable[[Tensor, Tensor], Tensor]


def _sgd(weights: list[Tensor], rate: float) -> Update:
    velocities = [torch.zeros_like(weight) for weight in weights]

    @torch.no_grad()
    def update(gradients: Sequence[Tensor]) -> None:
        torch._foreach_mul_(velocities, MOMENTUM)
        torch._foreach_add_(velocities, gradients)
        torch._foreach_add_(weights, velocities, alpha=-rate)

    return update


def _lamb(weights: list[Tensor], rate: float) -> Update:
    """PyTorch has no LAMB, so this is it in ``foreach`` operators."""
    means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))

    @torch.no_grad()
    def update(gradients: Sequence[Tensor]) -> None:
        torch._foreach_lerp_(means, gradients, 1 - BETAS[0])
        torch._foreach_mul_(squares, BETAS[1])
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - BETAS[1])
        sizes = torch._foreach_sqrt(squares)
        torch._foreach_add_(sizes, EPS)
        steps = torch._foreach_div(means, sizes)
        torch._foreach_add_(steps, weights, alpha=DECAY)
        norms = zip(torch._foreach_norm(weights), torch._foreach_norm(steps), strict=True)
        torch._foreach_mul_(steps, [torch.where(w * s > 0, w / s, 1.0) for w, s in norms])
        torch._foreach_add_(weights, steps, alpha=-rate)

    return update


def _eager_step(workload: Workload, model: nn.Module) -> Step:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    count = workload.accumulation
    if workload.optimizer == "momentum":
        update = torch.optim.SGD(weights, workload.rate, MOMENTUM, fused=True).step
    elif workload.optimizer == "adamw":
        update = torch.optim.AdamW(weights, workload.rate, BETAS, EPS, DECAY, fused=True).step
    elif workload.optimizer == "sgd":  # The fused form takes no sparse gradients.
        update = torch.optim.SGD(weights, workload.rate).step
    else:
        lamb = _lamb(weights, workload.rate)

        def update() -> None:
            lamb([weight.grad for weight in weights])

    def step(xs: Tensor, labels: Tensor) -> Tensor:
        for weight in weights:
            weight.grad = None
        for batch in zip(xs, labels, strict=True):
            loss = model(*batch)
            (loss / count if count > 1 else loss).backward()
        update()
        return loss.detach()

    return step


def _compile(function: Callable[..., Any], device: str, whole: bool = True) -> Callable[..., Any]:
    torch._dynamo.config.trace_autograd_ops = whole
    options = {"triton.cudagraphs": True} if device == "cuda" else {"cpp_wrapper": True}
    return torch.compile(function, fullgraph=whole, dynamic=False, options=options)


def _compiled_step(workload: Workload, model: nn.Module, device: str) -> Step:
    weights, count = list(model.parameters()), workload.accumulation
    update = (_sgd if workload.optimizer == "momentum" else _lamb)(weights, workload.rate)
    totals = [torch.zeros_like(weight) for weight in weights if count > 1]

    def whole(x: Tensor, labels: Tensor) -> Tensor:
        loss = model(x, labels)
        update(torch.autograd.grad(loss, weights))
        return loss.detach()

    def accumulate(x: Tensor, labels: Tensor) -> Tensor:
        loss = model(x, labels)
        torch._foreach_add_(totals, torch.autograd.grad(loss / count, weights))
        return loss.detach()

    def finish() -> None:
        update(totals)
        torch._foreach_zero_(totals)

    whole, accumulate, finish = (_compile(f, device) for f in (whole, accumulate, finish))

    def step(xs: Tensor, labels: Tensor) -> Tensor:
        if count == 1:
            return whole(xs[0], labels[0])
        for batch in zip(xs, labels, strict=True):
            loss = accumulate(*batch)
        finish()
        return loss

    return step


def prepare(
    workload: Workload, device: str, compiled: bool = False, channels_last: bool = True
) -> Callable[[], Side]:
    model, batches = workload.model().to(device), workload.batches()
    if channels_last and len(workload.sample) == 3:
        model = model.to(memory_format=torch.channels_last)
        batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in batches]
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):  # Inductor has no sparse tensors.
            layer.sparse = workload.optimizer == "sgd" and not compiled
    x, stream = batches[0][0], itertools.cycle(batches)
    grid = (workload.iterations, workload.accumulation, workload.micro_batch)
    changes = Changes(model)

    def train() -> Side:
        if compiled and workload.whole_step:
            step = _compiled_step(workload, model, device)
        else:
            step = _eager_step(workload, _compile(model, device, False) if compiled else model)

        def call() -> float:
            batches = (data.to(device).unflatten(0, grid) for data in next(stream))
            for batch in zip(*batches, strict=True):
                loss = step(*batch)
            return loss.item()

        return Side(call, lambda: changes.of(model.state_dict()))

    def infer() -> Side:
        torch.set_grad_enabled(False)
        forward = _compile(model, device) if compiled else model
        call = (lambda: forward(x)) if device == "cpu" else (lambda: forward(x.to(device)).cpu())
        return Side(call, lambda: call().numpy().ravel())

    return train if workload.optimizer else infer
