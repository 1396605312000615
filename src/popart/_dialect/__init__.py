"""PopART's operators, and where it departs from ONNX."""

from popart._dialect.metadata import broadcast_inputs, variable_settings
from popart._dialect.options import DialectOptions
from tremula.onnx import Dialect

__all__ = ["DialectOptions", "broadcast_inputs", "make_dialect", "variable_settings"]


def make_dialect(*, training: bool, options: DialectOptions) -> Dialect:
    return Dialect(opsets={"ai.graphcore": 1}, pad_scan_outputs=True)
