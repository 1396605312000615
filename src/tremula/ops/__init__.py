"""Our few operators. Each also works eagerly, outside capture."""

from tremula.ops.host import host_call
from tremula.ops.marks import checkpoint, mark_loss
from tremula.ops.matmul import serial_matmul
from tremula.ops.primitives import primitives

__all__ = ["checkpoint", "host_call", "mark_loss", "primitives", "serial_matmul"]
