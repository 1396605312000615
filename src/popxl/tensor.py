"""Tensor: a value in a graph. Its operators add to the current graph."""

from __future__ import annotations

import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import popxl
from popart._internal import ir as _ir
from popxl import dtypes
from popxl.context import gcg
from popxl.errors import UndefinedValue
from popxl.utils import to_numpy

if TYPE_CHECKING:
    from popxl.ir import Ir
    from popxl.replica_grouping import ReplicaGrouping

ScalarType = int | float | bool
HostTensor = np.ndarray | torch.Tensor | Iterable[ScalarType]
HostScalarTensor = ScalarType | HostTensor
host_tensor_types = (np.ndarray, torch.Tensor, Iterable)
_TILE_SETS = {_ir.TileSet.Compute: "compute", _ir.TileSet.IO: "io", None: "undefined"}


class TensorSpec(Mapping[str, Any]):
    """A tensor's shape and type, for ``create_graph``, or for ``graph_input(**spec)``."""

    def __init__(self, shape: Any, dtype: dtypes.dtype, meta_shape: Any = ()) -> None:
        self.shape, self.dtype, self.meta_shape = shape, dtype, meta_shape

    def to_dict(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype, "meta_shape": self.meta_shape}

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_dict())

    def __len__(self) -> int:
        return len(self.to_dict())

    def __hash__(self) -> int:
        return hash(self.to_tuple())

    def __repr__(self) -> str:
        return f"TensorSpec({', '.join(f'{name}={value}' for name, value in self.items())})"


def _method(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(popxl.ops, name)(self, *args, **kwargs)


def _operators(name: str) -> tuple[Any, Any]:
    """``tensor @ other`` and ``other @ tensor``. Data becomes a constant of the tensor's type."""
    return (
        lambda self, other: getattr(popxl.ops, name)(self, self._ensure_tensor(other)),
        lambda self, other: getattr(popxl.ops, name)(self._ensure_tensor(other), self),
    )


class Tensor:
    _pb_tensor: _ir.Tensor
    _stream: Any

    def __init__(self) -> None:
        raise RuntimeError("popxl.Tensor cannot be constructed directly.")

    @staticmethod
    def _from_pb_tensor(pb_tensor: _ir.Tensor) -> Any:
        if pb_tensor.front is None:
            kind = {"Variable": Variable, "Const": Constant}.get(pb_tensor.kind, Tensor)
            pb_tensor.front = object.__new__(kind)
            pb_tensor.front._pb_tensor = pb_tensor
        return pb_tensor.front

    id = property(lambda self: self._pb_tensor.id)
    name = property(lambda self: self._pb_tensor.name)
    scope = property(lambda self: self._pb_tensor.graph.id.str())
    rank = property(lambda self: self._pb_tensor.info.rank())
    nelms = property(lambda self: self._pb_tensor.info.nelms())

    @property
    def ir(self) -> Ir:
        return self._pb_tensor.graph.ir.front

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes._BY_OTHER[self._pb_tensor.info.dataType()]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._pb_tensor.info.shape())

    @property
    def meta_shape(self) -> tuple[int, ...]:
        """If it is a shard, the shape of the whole."""
        return tuple(self._pb_tensor.info.metaShape())

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype, self.meta_shape)

    def strides(self, shape: Iterable[int] | None = None) -> tuple[int, ...]:
        """In bytes."""
        return tuple(self._pb_tensor.info.strides(self.shape if shape is None else shape))

    @property
    def ipu(self) -> int:
        if (ipu := self._pb_tensor.likely_place()[0]) is None:
            raise UndefinedValue("Tensor's IPU is undefined.")
        return ipu

    @property
    def tile_set(self) -> str:
        if (tiles := self._pb_tensor.likely_place()[1]) is None:
            raise UndefinedValue("Tensor's tile set is undefined.")
        return _TILE_SETS[tiles]

    transpose, transpose_ = _method("transpose"), _method("transpose_")
    reshape, reshape_ = _method("reshape"), _method("reshape_")
    flatten, flatten_ = _method("flatten"), _method("flatten_")
    detach, detach_ = _method("detach"), _method("detach_")
    T, T_ = property(transpose), property(transpose_)
    copy_to_ipu = _method("ipu_copy")

    def diag(self) -> Tensor:
        if self.rank != 2:
            raise ValueError("Diag expected a 2d tensor.")
        step = self.shape[1] + 1
        return self.flatten()[: min(self.shape) * step : step]

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __mod__, __rmod__ = _operators("fmod")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("logical_and")
    __or__, __ror__ = _operators("logical_or")
    __pow__, __rpow__ = _method("pow"), _operators("pow")[1]
    __neg__, __invert__ = _method("negate"), _method("logical_not")

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc]
        """In place, unlike ``-=`` and the others."""
        popxl.ops.add_(self, self._ensure_tensor(other))
        return self

    def __getitem__(self, key: Any) -> Tensor:
        """Integers and slices as in NumPy. Indices gather rows, and a mask zeroes the rest."""
        ops, parts = popxl.ops, key if isinstance(key, tuple) else (key,)
        if not isinstance(key, bool) and all(isinstance(part, slice | int) for part in parts):
            return self._sliced(parts)
        if isinstance(key, (Tensor, *host_tensor_types)) and not isinstance(key, str):
            subscript = key if isinstance(key, Tensor) else constant(key)
            if subscript.dtype.is_int:
                return ops.gather(self, subscript)
            if subscript.dtype is dtypes.bool:
                return ops.where(subscript, self, constant(0, self.dtype))
        raise TypeError(
            "Only integers, slices (`:`), integer tensors and boolean tensors are valid indices, "
            f"not {key!r}."
        )

    def _sliced(self, parts: tuple[Any, ...]) -> Tensor:
        ops, single = popxl.ops, [axis for axis, part in enumerate(parts) if isinstance(part, int)]
        spans = [slice(part, part + 1 or None) if isinstance(part, int) else part for part in parts]
        steps = [span.step or 1 for span in spans]
        signs = [1 if step > 0 else -1 for step in steps]
        result = ops.slice(self, [s.start for s in spans], [s.stop for s in spans], signs)
        if steps != signs:
            result = ops.subsample(result, [*map(abs, steps)])
        return ops.squeeze(result, single) if single else result

    def _ensure_tensor(self, value: Any, dtype: dtypes.dtype | None = None) -> Tensor:
        if isinstance(value, Tensor):
            return value
        tensor = constant(value, dtype or self.dtype)
        if not tensor.nelms:
            raise ValueError(f"The value {value!r} has 0 elements. If it is meant, use `constant`.")
        return tensor

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError("Tensor is a scalar and doesn't have a length.")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self.dtype} {self.shape}]"

    # Otherwise Python would index it without end, and NumPy would take over `array + tensor`.
    __iter__ = __contains__ = __array_ufunc__ = None


class Constant(Tensor):
    """Its value is part of the graph."""


class Variable(Tensor):
    """Its value lasts between runs, and the host can read and write it."""

    _grouping: ReplicaGrouping | None

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        return self._grouping or self.ir.replica_grouping()

    @property
    def retrieval_mode(self) -> str:
        return "all_replicas" if self._pb_tensor.storage.all_replicas else "one_per_group"

    @property
    def _memmap_arr(self) -> np.memmap | None:
        data = self._pb_tensor.data
        return data if isinstance(data, np.memmap) else None

    @property
    def shape_on_replica(self) -> tuple[int, ...]:
        return self.shape

    @property
    def shape_on_host(self) -> tuple[int, ...]:
        """With a first axis for the groups, if there are several."""
        return self._pb_tensor.data.shape


TensorLike = Tensor | HostScalarTensor
TensorByRef = typing.NewType("TensorByRef", Tensor)
"""Annotates a parameter of a graph's function: the caller sees what the graph writes to it."""


def constant(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """A tensor of the current graph with a fixed value. The arguments are ``to_numpy``'s."""
    graph, array = gcg(), to_numpy(data, dtype, downcast, True, log2_scale, nan_on_overflow)
    if dtype is None and array.dtype.names:
        raise TypeError("Please explicitly set the data type of a float8 constant.")
    info = _ir.TensorInfo(dtypes.dtype.as_dtype(array.dtype)._pb_dtype, array.shape)
    tensor = graph._pb_graph.add_constant(graph._create_tensor_id(name), info, array)
    return Tensor._from_pb_tensor(tensor)


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """A new last input of the current graph. With ``by_ref``, callers see its changes."""
    graph, info = gcg(), _ir.TensorInfo(dtype._pb_dtype, shape)
    info.set(dtype._pb_dtype, metaShape=meta_shape)
    tensor = Tensor._from_pb_tensor(graph._pb_graph.add_input(graph._create_tensor_id(name), info))
    if by_ref:
        graph._by_ref_inputs.add(tensor)
    return tensor


def graph_output(t: Tensor) -> None:
    """Make ``t`` the current graph's next output."""
    popxl.ops.utils.check_in_graph(gcg(), t=t)
    gcg()._pb_graph.outputs.append(t._pb_tensor)


def __getattr__(name: str) -> Any:
    if name.endswith(("variable", "sharded_buffer")):  # The SDK defines them here.
        return getattr(popxl.variables, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
