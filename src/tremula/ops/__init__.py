"""Our few operators. Each also works eagerly, outside capture."""

from tremula.ops.control import cond, for_loop
from tremula.ops.host import host_call
from tremula.ops.marks import checkpoint, mark_loss
from tremula.ops.matmul import serial_matmul
from tremula.ops.primitives import primitives
from tremula.ops.printing import print_tensor
from tremula.ops.search import ctc_beam_search, farthest_points, suppress_boxes
from tremula.ops.slicing import dynamic_slice, dynamic_update

__all__ = [
    "checkpoint",
    "cond",
    "ctc_beam_search",
    "dynamic_slice",
    "dynamic_update",
    "farthest_points",
    "for_loop",
    "host_call",
    "mark_loss",
    "primitives",
    "print_tensor",
    "serial_matmul",
    "suppress_boxes",
]
