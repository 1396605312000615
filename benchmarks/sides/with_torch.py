"""PyTorch with its fused optimisers: eager, or with the model or the whole step compiled."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.sides.side import Changes, Result, Side, output_result, sketches
from benchmarks.workload import BETAS, DECAY, EPS, MOMENTUM, Workload

Update = Callable[[Sequence[Tensor]], None]
Step = Callable[[Tensor, Tensor], Tensor]
Moments = Callable[[], Sequence[Tensor]]
"""The optimiser's first moment of each weight that trains."""


def _trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _zeros(weights: list[Tensor]) -> list[Tensor]:
    """State for a step to change. torch.compile makes no CUDA graph unless it will stay put."""
    tensors = [torch.zeros_like(weight) for weight in weights]
    for tensor in tensors:
        if tensor.is_cuda:
            torch._dynamo.mark_static_address(tensor)
    return tensors


def _sgd(weights: list[Tensor], rate: float) -> tuple[Update, Moments]:
    velocities = _zeros(weights)

    @torch.no_grad()
    def update(gradients: Sequence[Tensor]) -> None:
        torch._foreach_mul_(velocities, MOMENTUM)
        torch._foreach_add_(velocities, gradients)
        torch._foreach_add_(weights, velocities, alpha=-rate)

    return update, lambda: velocities


def _lamb(weights: list[Tensor], rate: float) -> tuple[Update, Moments]:
    """PyTorch has no LAMB, so this is it in ``foreach`` operators."""
    means, squares = _zeros(weights), _zeros(weights)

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

    return update, lambda: means


def _optimizer(workload: Workload, weights: list[Tensor]) -> tuple[Callable[[], None], Moments]:
    if workload.optimizer == "lamb":
        update, moments = _lamb(weights, workload.rate)
        return lambda: update([weight.grad for weight in weights]), moments
    if workload.optimizer == "sgd":  # The fused form takes no sparse gradients.
        return torch.optim.SGD(weights, workload.rate).step, list
    if workload.optimizer == "adamw":
        optimizer = torch.optim.AdamW(weights, workload.rate, BETAS, EPS, DECAY, fused=True)
    else:
        optimizer = torch.optim.SGD(weights, workload.rate, MOMENTUM, fused=True)
    slot = "exp_avg" if workload.optimizer == "adamw" else "momentum_buffer"
    return optimizer.step, lambda: [optimizer.state[w].get(slot, torch.zeros(1)) for w in weights]


def _eager_step(workload: Workload, model: nn.Module) -> tuple[Step, Moments]:
    weights, count = list(_trained(model).values()), workload.accumulation
    update, moments = _optimizer(workload, weights)

    def step(xs: Tensor, labels: Tensor) -> Tensor:
        for batch in zip(xs, labels, strict=True):
            loss = model(*batch)
            (loss / count if count > 1 else loss).backward()
        update()
        for weight in weights:
            weight.grad = None
        return loss.detach()

    return step, moments


def _compile(function: Callable[..., Any], device: str, whole: bool = True) -> Callable[..., Any]:
    torch._dynamo.config.trace_autograd_ops = whole
    # The C++ wrapper saves microseconds an operator. A deep model's takes many minutes to build.
    options = {"triton.cudagraphs": True} if device == "cuda" else {"cpp_wrapper": whole}
    return torch.compile(function, fullgraph=whole, dynamic=False, options=options)


def _compiled_step(workload: Workload, model: nn.Module, device: str) -> tuple[Step, Moments]:
    weights, count = list(model.parameters()), workload.accumulation
    update, moments = (_sgd if workload.optimizer == "momentum" else _lamb)(weights, workload.rate)
    totals = _zeros(weights) if count > 1 else []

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

    return step, moments


def prepare(
    workload: Workload,
    device: str,
    compiled: bool = False,
    channels_last: bool = True,
    double: bool = False,
) -> Callable[[], Side]:
    torch.backends.cudnn.allow_tf32 = False  # float32 is float32, as it is in Tremula.
    model, batches = workload.model().to(device), workload.batches()
    if double:
        model = model.double()
        batches = [(x.double() if x.is_floating_point() else x, y) for x, y in batches]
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
            step, moments = _compiled_step(workload, model, device)
        else:
            forward = _compile(model, device, whole=False) if compiled else model
            step, moments = _eager_step(workload, forward)

        def call() -> float:
            batches = (data.to(device).unflatten(0, grid) for data in next(stream))
            for batch in zip(*batches, strict=True):
                loss = step(*batch)
            return loss.item()

        def result(loss: float) -> Result:
            found = changes.of_model(model, loss if workload.accumulation == 1 else None)
            return found | {"gradient": sketches(zip(_trained(model), moments(), strict=False))}

        return Side(call, result)

    def infer() -> Side:
        model.requires_grad_(False)
        forward = _compile(model, device) if compiled else model
        call = (lambda: forward(x)) if device == "cpu" else (lambda: forward(x.to(device)).cpu())
        return Side(call, output_result)

    return train if workload.optimizer else infer
