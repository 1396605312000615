"""RemoteBuffer: tensors of one shape, outside the graphs, addressed by an offset."""

from collections.abc import Iterable

from popart._internal.ir import TensorInfo
from popart._internal.ir import tensor as _ir
from popxl.context import gir
from popxl.dtypes import dtype
from popxl.tensor import Tensor


class RemoteBuffer:
    """Each replica has ``entries`` tensors of its own. They last from one run to the next."""

    def __init__(self, tensor_shape: Iterable[int], tensor_dtype: dtype, entries: int = 1) -> None:
        buffers = gir()._pb_ir.buffers
        info = TensorInfo(tensor_dtype._pb_dtype, tensor_shape)
        self._pb_buffer = _ir.RemoteBuffer(len(buffers) + 1, info, _checked(entries))
        buffers.append(self._pb_buffer)

    def set_remote_buffer_info(
        self, tensor_dtype: dtype, tensor_shape: Iterable[int], entries: int
    ) -> None:
        self.entries = entries
        self._pb_buffer.info.set(tensor_dtype._pb_dtype, tensor_shape)

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        shape = self.tensor_shape if num_shards == 1 else self.meta_shape
        if (t.shape, t.dtype) != (shape, self.tensor_dtype):
            raise ValueError(
                f"Tensor {t.id} does not match buffer. It is {t.dtype.name}{list(t.shape)}, and "
                f"the entries are {self.tensor_dtype.name}{list(shape)}."
            )

    @property
    def remote_buffer_id(self) -> int:
        return self._pb_buffer.id

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return tuple(self._pb_buffer.info.shape())

    @property
    def tensor_dtype(self) -> dtype:
        return dtype.as_dtype(self._pb_buffer.info.dataType())

    @property
    def entries(self) -> int:
        return self._pb_buffer.entries

    @entries.setter
    def entries(self, entries: int) -> None:
        self._pb_buffer.entries = _checked(entries)

    @property
    def meta_shape(self) -> tuple[int, ...]:
        """If the entries are shards, the shape of the whole."""
        return tuple(self._pb_buffer.info.metaShape())

    @meta_shape.setter
    def meta_shape(self, shape: Iterable[int] | None) -> None:
        info = self._pb_buffer.info
        info.set(info.dataType(), metaShape=shape or ())


def _checked(entries: int) -> int:
    if entries < 1:
        raise ValueError(f"Entries must be a non-zero, positive integer. Got {entries}")
    return int(entries)


def remote_buffer(
    tensor_shape: Iterable[int], tensor_dtype: dtype, entries: int = 1
) -> RemoteBuffer:
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)
