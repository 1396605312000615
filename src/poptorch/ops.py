"""Functions to call inside ``forward``. They all work in plain PyTorch too."""

from typing import Any

import torch

from poptorch._blocks import BeginBlock, Block, BlockFunction, LegacyBeginBlockFn, removeBlocks
from poptorch._errors import create_error, require, sdk_errors
from poptorch._ops import context
from poptorch._ops.control import cond, for_loop
from poptorch._ops.custom import custom_op, registerCustomOp
from poptorch._ops.hints import (
    MultiConv,
    NameScope,
    nop,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from poptorch._ops.host import CPU, ipu_print_tensor
from poptorch._ops.tensors import (
    ctc_beam_search_decoder,
    dynamic_slice,
    dynamic_update,
    fps,
    nearest,
)
from poptorch._options.base import require_type
from poptorch.enums import MatMulSerializationMode
from tremula import capture, ops

__all__ = [
    "CPU",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "LegacyBeginBlockFn",
    "MultiConv",
    "NameScope",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "identity_loss",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "nearest",
    "nop",
    "recomputationCheckpoint",
    "registerCustomOp",
    "removeBlocks",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]

_SERIAL_AXES: dict[MatMulSerializationMode, Any] = {
    MatMulSerializationMode.InputChannels: "rows",
    MatMulSerializationMode.ReducingDim: "inner",
    MatMulSerializationMode.OutputChannels: "columns",
}


def isRunningOnIpu() -> bool:
    """True while ``forward`` is being captured for a wrapped model, and False on the host."""
    return capture.is_capturing()


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Mark ``x`` as the loss, after taking its "sum" or "mean", or leaving it with "none".

    Arithmetic on the result changes what is returned, but not the gradient.
    """
    require(
        reduction in ("sum", "mean", "none"),
        f"Unsupported reduction type! Choose sum, mean or none, not {reduction!r}.",
    )
    if not isinstance(x, torch.Tensor):
        raise create_error(f"identity_loss takes a tensor, not {type(x)}.")
    if compilation := context.current():
        compilation.loss_marked_by_user = True
    return ops.mark_loss(x if reduction == "none" else getattr(x, reduction)())


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Keep these tensors for the backward pass, so that recomputation restarts from them."""
    sequence = len(tensors) == 1 and isinstance(tensors[0], (tuple, list))
    items = tensors[0] if sequence else tensors
    if not all(isinstance(item, torch.Tensor) for item in items):
        raise ValueError("All inputs must be tensors")
    kept = [ops.checkpoint(item) for item in items]
    if sequence:
        return type(items)(kept)
    return kept[0] if len(kept) == 1 else tuple(kept)


def serializedMatMul(
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> torch.Tensor:
    """``lhs @ rhs`` as ``factor`` smaller products. ``keep_precision`` is a hint."""
    require_type(mode, MatMulSerializationMode, "mode")
    require_type(factor, int, "factor")
    require_type(keep_precision, bool, "keep_precision")
    if mode is MatMulSerializationMode.Disabled or factor in (0, 1):
        return torch.matmul(lhs, rhs)
    with sdk_errors():
        return ops.serial_matmul(lhs, rhs, _SERIAL_AXES[mode], factor)
