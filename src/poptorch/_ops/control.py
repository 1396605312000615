"""Loops and branches that depend on tensors."""

import operator

from torch import Tensor

from poptorch._errors import create_error, sdk_errors
from poptorch._ops import context
from tremula import ops
from tremula.ops.control import Body


def _require_inference(name: str, way_round: str) -> None:
    if (compilation := context.current()) and compilation.training:
        raise create_error(f"poptorch.{name}() is only supported in inference. {way_round}")


@sdk_errors()
def for_loop(count: int, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """Apply ``body`` to its own results ``count`` times. ``inputs`` are left unchanged."""
    demand = "poptorch.for_loop expects input tensors (inputs) to be a list of tensors."
    if not isinstance(inputs, list):
        raise ValueError(f"{demand} (Object is not list)")
    for index, item in enumerate(inputs):
        if not isinstance(item, Tensor):
            raise ValueError(
                f"{demand} (Object contained in list at index {index} is not torch.tensor)"
            )
    _require_inference("for_loop", "To train, use Python's own for.")
    return ops.for_loop(operator.index(count), body, inputs)


@sdk_errors()
def cond(
    condition: Tensor,
    then_body: Body,
    then_inps: list[Tensor],
    else_body: Body,
    else_inps: list[Tensor],
) -> list[Tensor]:
    """``then_body(*then_inps)`` if ``condition`` holds, or else ``else_body(*else_inps)``.

    Both must return the same shapes. A compiled model may compute both, and select one.
    """
    if not isinstance(then_inps, list) or not isinstance(else_inps, list):
        raise ValueError(
            "poptorch.cond expects then_inps and else_inps tensors to be a list of tensors. "
            "(Object is not list)"
        )
    context.require_tensor(condition, "poptorch.cond takes its condition as a torch.tensor")
    _require_inference("cond", "To train, compute both sides and choose with torch.where().")
    return ops.cond(condition, then_body, then_inps, else_body, else_inps)
