"""Marks that change no value, but tell the engine something about it."""

from dataclasses import replace

from torch import Tensor

from tremula._torch.tracing import current_tracer
from tremula.program import Note


def mark_loss(x: Tensor) -> Tensor:
    """Mark ``x`` as a loss. Training minimises the sum of the one mark that feeds no other."""
    tracer = current_tracer()
    if tracer is None:
        return x
    with tracer.noting(replace(tracer.note or Note(), loss=True)):
        return x.clone()


def checkpoint(x: Tensor) -> Tensor:
    """Keep the values that are live here, and recompute those between checkpoints."""
    tracer = current_tracer()
    if tracer is not None:
        note = tracer.note or Note()
        tracer.note = replace(note, section=note.section + 1)
    return x
