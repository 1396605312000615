"""Compares kernels with PyTorch in float64."""

import copy
import math

import torch

import poptorch
from tremula.kernels.registry import ROWS


def bound(row):
    """The error that the row named so states."""
    return next(each.error for each in ROWS if each.name == row)


def scrambled(draw, x):
    """The same values, with the axes in another order in memory, and sometimes with gaps."""
    order = draw.sample(range(x.dim()), x.dim())
    gaps = [draw.choice([0, 0, 1]) for _ in order]
    shape = [x.shape[axis] for axis in order]
    memory = x.new_full([size + gap for size, gap in zip(shape, gaps, strict=True)], 77)
    view = memory[tuple(map(slice, shape))].permute([order.index(a) for a in range(x.dim())])
    return view.copy_(x)


def assert_within(found, exact, error, name="the result"):
    """The largest error is at most ``error`` of the largest exact value.

    Where the exact value is NaN or infinite, the one found is not finite either.
    """
    assert found.shape == exact.shape, name
    finite = exact.isfinite()
    assert not found[~finite].isfinite().any(), f"{name} hides NaN or infinity"
    if finite.all() and exact.numel():
        worst = (found.double() - exact).abs().max().item()
        assert worst <= error * exact.abs().max().item() + 1e-30, f"{name} is off by {worst:.2g}"


def _loss(results):
    return results[-1] if isinstance(results, tuple) else results


def check_training(
    model, inputs, rows, accumulation=1, backend="direct", error=1e-4, each_alone=True
):
    """One update of a model (loss last) equals eager PyTorch's, and ``rows`` ran.

    Unless ``each_alone``, a tensor's error is held against the largest of all the tensors.
    """
    exact = copy.deepcopy(model).double()
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    losses = []
    for batch in zip(*(x.chunk(accumulation) for x in wide), strict=True):
        losses.append(_loss(exact(*batch)))
        (losses[-1] / accumulation).backward()
    rate = 2.0**20  # So large that subtracting it from a weight loses none of a gradient.
    before = {name: weight.detach().double() for name, weight in model.named_parameters()}
    options = poptorch.Options().outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(accumulation)
    options.Tremula.backend(backend)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), rate))
    assert_within(
        _loss(trainer(*inputs)).flatten(), torch.stack(losses).detach(), error, "the loss"
    )
    summary = trainer.summary()
    assert summary.backend == backend
    assert set(rows) <= set(summary.kernels), summary.kernels
    gradients = {n: w.grad for n, w in exact.named_parameters() if w.grad is not None}
    scale = max(g.abs().max().item() for g in gradients.values())
    for name, gradient in gradients.items():
        found = (before[name] - model.get_parameter(name).detach()) / rate
        size = gradient.abs().max().item()
        if not each_alone:
            assert (found - gradient).abs().max() <= error * scale, name
        elif math.isfinite(size) and size < 1e-3 * scale:  # It is zero but for rounding, or nearly.
            assert (found - gradient).abs().max() <= error * 0.1 * scale, name
        else:
            assert_within(found, gradient, error, name)
    for name, buffer in exact.named_buffers():
        shift = 0 if each_alone else 1
        assert_within(model.get_buffer(name) + shift, buffer.double() + shift, error, name)
    trainer.destroy()
    return summary
