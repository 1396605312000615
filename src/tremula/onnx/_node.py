"""What operator rows see: a Node, and the Values that flow between nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx
import torch
from torch import Tensor

from tremula.onnx._structure import describe
from tremula.onnx._types import NARROW, element_type, from_proto

_MOST_KNOWN = 1024


@dataclass(eq=False)
class Value:
    """A tensor at import time: real if it is a constant, otherwise on the meta device."""

    tensor: Tensor
    narrow: int | None = None
    """The ONNX type, where that is narrower than the tensor's own."""
    name: str | None = None
    """Set for the model's inputs and state."""
    parents: tuple[Value, ...] = field(default=(), repr=False)
    guard: Value | None = field(default=None, repr=False)
    """The run-time condition of the branch that made it."""
    lasting: bool = False
    """A constant that depends on no shape either, so that all runs of the model share it."""

    def __post_init__(self) -> None:
        # Read now: a capture would take a later look at the tensor for a use of it.
        self.shape: tuple[int, ...] = tuple(self.tensor.shape)
        self.dtype = self.tensor.dtype
        self.static = not self.tensor.is_meta
        self.constant = self.static and not self.tensor.requires_grad

    @property
    def element_type(self) -> int:
        return self.narrow or element_type(self.dtype)

    @cached_property
    def python(self) -> Any:
        """A constant as nested lists. Cached, so that it is never read during capture."""
        return self.tensor.tolist()

    def sources(self) -> tuple[str, ...]:
        """The names of the inputs and state that the value depends on."""
        seen, pending = {self}, [self]
        while pending:
            fresh = set(pending.pop().parents) - seen
            seen |= fresh
            pending += fresh
        return tuple(sorted(value.name for value in seen if value.name is not None))


def constant_of(proto: onnx.TensorProto | onnx.SparseTensorProto) -> Value:
    element = (proto.values if isinstance(proto, onnx.SparseTensorProto) else proto).data_type
    return Value(from_proto(proto), narrow=element if element in NARROW else None)


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    version: int
    """The version of the node's operator set."""
    attributes: dict[str, Any]
    """Python values, with the schema's defaults. Strings are decoded; protos stay protos."""
    annotations: Mapping[str, Any]
    """Attributes whose names start with ``__``, the enclosing nodes' included."""
    training: bool
    parent: Node | None = None
    """The If, Loop, Scan or function call that the node is part of."""
    operands: tuple[Value | None, ...] = ()
    tensors: tuple[Any, ...] = ()
    guard: Tensor | None = None
    written: set[int] = field(default_factory=set)
    memo: dict[Any, Any] = field(default_factory=dict, repr=False)
    """What has been worked out for the node, and serves its next run too."""

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    @property
    def outputs(self) -> int:
        """The number of outputs, up to the last that has a name."""
        return max((index + 1 for index, name in enumerate(self.proto.output) if name), default=0)

    def __str__(self) -> str:
        return describe(self.proto) + (f" in {self.parent}" if self.parent else "")

    def __getitem__(self, attribute: str) -> Any:
        if attribute not in self.attributes:
            raise ValueError(f"the attribute {attribute!r} is missing")
        return self.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def choice(self, attribute: str, options: Mapping[Any, Any], default: Any = None) -> Any:
        """The entry of ``options`` that an attribute selects."""
        key = self.get(attribute, default)
        if key not in options:
            raise ValueError(f"{attribute} must be one of {list(options)}, not {key!r}")
        return options[key]

    def called(self, operands: Any, tensors: Any, guard: Tensor | None) -> Node:
        """A copy for one call of its row. ``dataclasses.replace`` takes as long as most rows."""
        copy = object.__new__(Node)
        copy.__dict__ = {**vars(self), "operands": operands, "tensors": tensors, "guard": guard}
        return copy

    def is_constant(self, index: int) -> bool:
        """Whether an input is given, is known at import time, and does not train."""
        value = self.operands[index] if index < len(self.operands) else None
        return value is not None and value.constant

    def known(self, index: int) -> Any:
        """An input as Python numbers if it is a small constant, and otherwise None."""
        value = self.operands[index] if self.is_constant(index) else None
        return value.python if value and math.prod(value.shape) <= _MOST_KNOWN else None

    def derived(self, function: Callable[..., Tensor], *constants: Value | None) -> Value:
        """``function(node, *tensors)``, which is computed only once for lasting constants."""
        tensors = (value and value.tensor for value in constants)
        if not all(value.lasting for value in constants if value):
            return Value(function(self, *tensors))
        key = function, *constants
        if key not in self.memo:
            with torch.inference_mode(False):
                self.memo[key] = Value(function(self, *tensors), lasting=True)
        return self.memo[key]

    def guarded(self, tensor: Tensor, harmless: int) -> Tensor:
        """Replaces an index or divisor while the node's branch is the one not taken."""
        return tensor if self.guard is None else torch.where(self.guard, tensor, harmless)

    def writable(self, index: int) -> Tensor:
        """An input to change in place. The change persists if the input is state."""
        value = self.operands[index]
        if value is None or value.name is None:
            return self.tensors[index].detach().clone()
        if self.guard is not None:
            raise ValueError("state cannot be changed under a condition that depends on data")
        self.written.add(index)
        return self.tensors[index]
