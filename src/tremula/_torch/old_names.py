"""Names that libraries of the SDK's time read from PyTorch's private modules."""

import typing

from torch.fx import _symbolic_trace


def restore_tracer_names() -> None:
    """Before 2.5, PyG's ``to_hetero`` takes its type annotations from FX's tracer."""
    for name in ("Callable", "List", "Type", "Union"):
        vars(_symbolic_trace).setdefault(name, getattr(typing, name))
