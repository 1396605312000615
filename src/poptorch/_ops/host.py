"""Operators that hand tensors to Python while the model runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poptorch._errors import create_error, impossible
from poptorch._ops import context
from poptorch._options.base import require_type
from tremula import ops
from tremula.graph import Spec
from tremula.ops.host import rehearse
from tremula.ops.printing import Format

FLOAT_FORMATS = ("auto", "fixed", "scientific", "none")


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


class CPU:
    """Wraps a function of tensors, so that it runs in Python for every micro-batch.

    It is also called once on zeros, at compilation, and its results must keep those shapes.
    No gradient passes through it.
    """

    __module__ = "poptorch"  # Saved models name this class.

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        if not callable(layer_to_call):
            raise create_error(f"poptorch.CPU takes a function, not {type(layer_to_call)}.")
        if isinstance(layer_to_call, torch.nn.Module):
            layer_to_call.requires_grad_(False)
        self._layer_to_call = layer_to_call
        self._ID = ID

    execute = impossible("CPU.execute")
    registerPersistentData = impossible("CPU.registerPersistentData")

    def __call__(self, *inputs: Tensor) -> Any:
        function, compilation = self._layer_to_call, context.current()
        if compilation is None:
            return function(*inputs)
        for item in inputs:
            context.require_tensor(item, f"The CPU op {self._ID} takes only tensors")
        differentiated = compilation.training and torch.is_grad_enabled()
        if differentiated and any(item.requires_grad for item in inputs):
            raise create_error(
                f"No gradient can pass through the CPU op {self._ID}. Use it in an "
                "inferenceModel, or detach() its inputs."
            )
        example = rehearse(function, inputs)
        for item in _as_list(example):
            context.require_tensor(item, f"The CPU op {self._ID} must return only tensors")
        specs = [Spec(tuple(item.shape), item.dtype) for item in _as_list(example)]
        results = ops.host_call(lambda *real: _as_list(function(*real)), inputs, specs)
        return results if isinstance(example, list | tuple) else results[0]


def ipu_print_tensor(
    tensor: Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> Tensor:
    """Return ``tensor``, and print it to standard error when a compiled model runs.

    Use the result in its place, or nothing is printed. The gradient is printed as
    ``<title>_gradient``. A threshold, a width or ``digits`` of 0 is no limit.
    """
    context.require_tensor(tensor, "ipu print tensor must take a torch.tensor argument")
    limits = (summarise_threshold, edge_items, max_line_width, digits)
    if not all(isinstance(limit, int) and limit >= 0 for limit in limits):
        raise create_error(f"ipu_print_tensor's limits must be 0 or more, not {limits}.")
    if float_format not in FLOAT_FORMATS:
        raise create_error(f"float_format must be one of {FLOAT_FORMATS}, not {float_format!r}.")
    for text in (title, separator, open_bracket, close_bracket):
        require_type(text, str, "A title, a separator or a bracket")
    if context.current() is None:
        return tensor
    notation: Any = float_format
    layout = Format(*limits, notation, separator, (open_bracket, close_bracket))
    return ops.print_tensor(tensor, title, bool(print_gradient), layout)
