"""Kernels for an ONNX model that is interpreted, and so has no graph in which to pick rows."""

import functools

from torch import Tensor

from tremula.capture import is_capturing
from tremula.kernels.builds import warn_of
from tremula.kernels.library import Library, load_all
from tremula.plan import Tuning


def can_call(library: Library, x: Tensor) -> bool:
    """Whether to call one of the library's kernels on ``x`` now. It is built when first wanted."""
    return x.is_cpu and not is_capturing() and _loads(library)


@functools.cache
def _loads(library: Library) -> bool:
    if not Tuning().kernels:
        return False
    failures = load_all([library], None)
    warn_of(failures)
    return not failures
