"""Streams between the host and the program."""

from collections.abc import Iterable
from typing import Self

from popart._internal.ir import TensorInfo
from popxl.context import gmg
from popxl.dtypes import dtype
from popxl.tensor import Tensor


class Stream:
    _stream_tensor: Tensor

    def __init__(self) -> None:
        raise NotImplementedError("A stream comes from `h2d_stream` or `d2h_stream`.")

    @classmethod
    def _create(cls, shape: Iterable[int], dtype: dtype, name: str) -> Self:
        main, own = gmg(), object.__new__(cls)
        info = TensorInfo(dtype._pb_dtype, shape)
        tensor = main._pb_graph.add_tensor(main._create_tensor_id(name), info, "Stream")
        own._stream_tensor = Tensor._from_pb_tensor(tensor)
        own._stream_tensor._stream = own
        return own

    dtype = property(lambda self: self._stream_tensor.dtype)
    shape = property(lambda self: self._stream_tensor.shape)
    spec = property(lambda self: self._stream_tensor.spec)
    tensor_id = property(lambda self: self._stream_tensor.id)

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self._stream_tensor}"


class HostToDeviceStream(Stream):
    """Each ``host_load`` takes its next item."""


class DeviceToHostStream(Stream):
    """Each ``host_store`` gives it its next item."""


def h2d_stream(shape: Iterable[int], dtype: dtype, name: str | None = None) -> HostToDeviceStream:
    return HostToDeviceStream._create(shape, dtype, name or "h2d_stream")


def d2h_stream(shape: Iterable[int], dtype: dtype, name: str | None = None) -> DeviceToHostStream:
    return DeviceToHostStream._create(shape, dtype, name or "d2h_stream")
