"""Turns an ``nn.Module``, or any function of tensors, into a Program."""

from tremula.capture.assumptions import is_assumption
from tremula.capture.function import capture
from tremula.capture.module import capture_module
from tremula.capture.scope import gradient_of, is_capturing, recompute, set_block, source

__all__ = [
    "capture",
    "capture_module",
    "gradient_of",
    "is_assumption",
    "is_capturing",
    "recompute",
    "set_block",
    "source",
]
