"""What the code being captured can ask of the capture, or tell it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from tremula._torch.tracing import current_tracer, real_tensors
from tremula.capture.recorder import Recorder
from tremula.errors import CaptureError, user_source
from tremula.program import Block


def _recorder() -> Recorder | None:
    tracer = current_tracer()
    return tracer if isinstance(tracer, Recorder) else None


def current_recorder() -> Recorder:
    recorder = _recorder()
    assert recorder is not None, "Only for use during a capture."
    return recorder


def is_capturing() -> bool:
    return _recorder() is not None


def replica_count() -> int | None:
    """The number of replicas, over all processes; None outside capture."""
    recorder = _recorder()
    return None if recorder is None else recorder.replicas


def is_known(tensor: Tensor) -> bool:
    """Whether a tensor's value follows from constants alone."""
    recorder = _recorder()
    return recorder is None or recorder.constant_values.holds(tensor)


def known_value(tensor: Tensor) -> Any:
    """``tensor.tolist()``, or None if that is known only at run time."""
    recorder = _recorder()
    if recorder is not None and not recorder.constant_values.holds(tensor):
        return None
    with real_tensors():
        return (tensor if recorder is None else recorder.constant_values.value(tensor)).tolist()


def set_block(block: Block | None) -> None:
    """Later operators belong to ``block``."""
    recorder = _recorder()
    if recorder is not None:
        recorder.note = replace(recorder.note, block=block)


@contextlib.contextmanager
def _noting(name: str, value: Any) -> Iterator[None]:
    recorder = _recorder()
    if recorder is None:
        yield
        return
    previous = getattr(recorder.note, name)
    recorder.note = replace(recorder.note, **{name: value})
    try:
        yield
    finally:
        recorder.note = replace(recorder.note, **{name: previous})


def recompute(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Operators inside are recomputed in the backward pass, instead of kept."""
    return _noting("recompute", enabled)


def recomputed_alone() -> contextlib.AbstractContextManager[None]:
    """Like ``recompute``, but apart from the region before it, so that one is live at a time."""
    recorder = current_recorder()
    return _noting("recompute", recorder.note.recompute or next(recorder.region_numbers))


def source(label: str) -> contextlib.AbstractContextManager[None]:
    """Errors in the operators inside name ``label`` instead of a line of Python."""
    return _noting("source", label)


def gradient_of(x: Tensor) -> Tensor:
    """A stand-in for the scaled loss's gradient with respect to ``x``, to return as an output."""
    recorder = _recorder()
    if recorder is None:
        raise CaptureError("A gradient can be asked for only during capture.", user_source())
    return recorder.watch(x)
