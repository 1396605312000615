"""One call of a row, and errors that name its node."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import Tensor

from tremula.errors import TremulaError
from tremula.onnx._errors import ModelError
from tremula.onnx._node import Node, Value
from tremula.onnx._structure import describe
from tremula.onnx._table import Row

_ROW_FAILURES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)


@contextlib.contextmanager
def blaming(subject: Callable[[], str], doing: str = "import") -> Iterator[None]:
    """Turns what a row or PyTorch raises into an error that names the node."""
    try:
        yield
    except TremulaError as error:
        if error.source is None:  # An empty source says that the message names the node.
            error.source = subject()
        raise
    except _ROW_FAILURES as error:
        raise ModelError(f"Cannot {doing} {subject()}: {_reason(error)}", source="") from error


def _reason(error: Exception) -> str:
    wanted = re.search(r"you tried to allocate (\d+) bytes", str(error))
    if wanted or isinstance(error, MemoryError | torch.OutOfMemoryError):
        amount = f"{int(wanted[1]) / 2**30:,.1f} GiB, " if wanted else ""
        return f"it needs {amount}more memory than there is. Use smaller inputs."
    return str(error)


def with_inputs(proto: onnx.NodeProto, parent: Node | None, inputs: Sequence[Any]) -> str:
    shapes = ", ".join(
        f"{name!r} {str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        for name, value in zip(proto.input, inputs, strict=True)
        if isinstance(value, Value)
    )
    where = describe(proto) + (f" in {parent}" if parent else "")
    return f"{where} (inputs {shapes})" if shapes else where


@dataclass(eq=False)
class Step:
    row: Row
    node: Node
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...] = ()
    guard: Value | None = None

    def operands(self) -> list[Value]:
        """The values that the step reads at run time."""
        values = [item for index, item in enumerate(self.inputs) if index not in self.row.static]
        return [value for value in (*values, self.guard) if value is not None]

    def run(self, read: Callable[[Value], Tensor]) -> Any:
        """Calls the row with the tensors that ``read`` gives. Returns a tuple of tensors."""
        arguments: list[Any] = [
            value and (value.python if index in self.row.static else read(value))
            for index, value in enumerate(self.inputs)
        ]
        for index, name in self.row.static.items():
            arguments += [None] * (index + 1 - len(arguments))
            if arguments[index] is None:
                arguments[index] = self.node.get(name)
        guard = read(self.guard) if self.guard else None
        result = self.row.function(self.node.called(self.inputs, arguments, guard), *arguments)
        if result is NotImplemented:
            return result
        return (result,) if isinstance(result, Tensor) else tuple(result)
