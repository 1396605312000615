"""Gives a compiled loss a ``grad_fn``, which hands over the gradients that came with it."""

from typing import Any

import torch
from torch import Tensor

from tremula._compile.recording import Recording


class CompiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[Any, ...], *weights: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.gradients, ctx.scale = given
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *others: Tensor | None) -> Any:
        if gradient is None or any(x is not None for x in others):
            raise RuntimeError(
                "Only the loss of a function from tremula.compile has a gradient. Compute all of "
                "the loss inside that function, or detach() its other results."
            )
        if ctx.gradients is None or torch.is_grad_enabled():
            raise RuntimeError(
                "The loss of a function from tremula.compile can be back-propagated only once, "
                "and without create_graph. Call the function again, or leave it uncompiled."
            )
        # With no other reference to a gradient, autograd makes it the .grad without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        if (scale := (gradient * ctx.scale).item()) != 1:
            for x in gradients:
                x.mul_(scale)
        return None, *gradients


def attach(recording: Recording, results: list[Tensor], scale: float) -> list[Tensor]:
    """A job's outputs. ``scale`` times its gradients are those of its loss."""
    count = len(recording.program.outputs)
    outputs, gradients = results[:count], results[count:]
    assert recording.loss is not None
    places = [recording.loss, *recording.attached]
    given = ([outputs[place] for place in places], gradients, scale)
    attached = CompiledLoss.apply(given, *recording.trainable.values())
    for place, x in zip(places, attached, strict=True):
        outputs[place] = x
    return outputs
