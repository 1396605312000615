"""Shapes and types, node by node, for programs that build a model."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import torch

from tremula.onnx import _schemas as schemas
from tremula.onnx._dialect import Dialect
from tremula.onnx._errors import NotStaticError
from tremula.onnx._inputs import fixed, placeholder
from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Value, constant_of
from tremula.onnx._structure import reads

_LARGEST_CONSTANT = 4096


class Inference:
    """Runs each added node's row on meta tensors, so it agrees with the import by design.

    A tensor that was never declared is unknown, and so is whatever depends on it.
    """

    def __init__(
        self,
        opsets: Mapping[str, int],
        dialect: Dialect | None = None,
        functions: Iterable[onnx.FunctionProto] = (),
    ) -> None:
        dialect = dialect or Dialect()
        self._lowering = Lowering(opsets, schemas.functions_of(functions), dialect, False)

    @property
    def opsets(self) -> dict[str, int]:
        """Versions by domain. Changes apply to the nodes added afterwards."""
        return self._lowering.opsets

    def child(self) -> Inference:
        """Inference for a subgraph, which sees this graph's tensors."""
        child = copy.copy(self)
        child._lowering = copy.copy(self._lowering)
        child._lowering.scope = self._lowering.scope.new_child()
        return child

    def declare(self, name: str, shape: Sequence[int], dtype: Any) -> None:
        """Adds an input. ``dtype`` is PyTorch's, NumPy's or a ``TensorProto.DataType``."""
        self._lowering.scope[name] = placeholder(name, shape, dtype)

    def constant(self, name: str, data: Any) -> None:
        """Adds an initializer. Only a small one's values are kept, as they may decide shapes.

        ``data`` is a tensor, an array or a proto.
        """
        if isinstance(data, onnx.TensorProto) and math.prod(data.dims) > _LARGEST_CONSTANT:
            self.declare(name, data.dims, data.data_type)
        elif isinstance(data, onnx.TensorProto | onnx.SparseTensorProto):
            self._lowering.scope[name] = constant_of(data)
        elif torch.Size(data.shape).numel() > _LARGEST_CONSTANT:
            self.declare(name, data.shape, data.dtype)
        else:
            self._lowering.scope[name] = fixed(name, data)

    def add(self, node: onnx.NodeProto) -> list[Value | None]:
        """The node's outputs, each with ``shape``, ``dtype`` and ``element_type``, or None."""
        lowering = self._lowering
        schemas.check_operators([node], lowering.opsets, lowering.functions, lowering.dialect)
        if all(name in lowering.scope for name in reads(node)):
            lowering.steps, lowering.visited = [], 0
            try:
                with torch.no_grad():
                    lowering.node(node)
            except NotStaticError:
                return [None] * len(node.output)
        return [self.get(name) for name in node.output]

    def get(self, name: str) -> Value | None:
        value = self._lowering.scope.get(name)
        return value if isinstance(value, Value) else None
