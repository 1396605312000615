"""How data reaches a session and results leave it."""

import abc
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from popart._errors import popart_exception, popart_runtime_error
from popart._logging import log
from popart._tensor_info import TensorInfo

__all__ = ["IStepIO", "IWeightsIO", "PyStepIO", "PyStepIOCallback", "PyWeightsIO"]

_WIDE = {np.dtype(np.int32): np.dtype(np.int64), np.dtype(np.uint32): np.dtype(np.uint64)}


@dataclass(frozen=True)
class Stream:
    """An input or an anchor."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    """Of one micro-batch."""
    axes: tuple[int, int, int]
    """The batches, accumulation steps and replicas that one run transfers."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.axes)

    def check_type(self, array: np.ndarray) -> None:
        """Integers may be 32 or 64 bits wide, and 8-bit floats may come as their bytes."""
        given, own = array.dtype, self.dtype
        as_bytes = own.name.startswith("float8") and given == np.uint8
        if _WIDE.get(given, given) != _WIDE.get(own, own) and not as_bytes:
            raise popart_runtime_error(
                f"Type discrepancy for tensor {self.name}. User provided : {_type_name(given)} "
                f"and expected : {_type_name(own)}. Convert the array with astype(np.{own})."
            )

    def typed(self, array: np.ndarray) -> np.ndarray:
        """A flat view of an array that ``check_type`` accepts."""
        flat = array.reshape(-1)
        return flat.view(self.dtype) if flat.dtype == np.uint8 else flat


def _type_name(dtype: np.dtype) -> str:
    try:
        return TensorInfo(dtype, ()).data_type()
    except popart_exception:
        return str(dtype)


def _usable(owner: str, role: str, name: str, array: Any) -> np.ndarray:
    if role == "input":
        array = np.asarray(array)
    elif not isinstance(array, np.ndarray):
        raise popart_exception(
            f"{owner} needs a NumPy array for tensor '{name}', not a {type(array).__name__}."
        )
    if not array.flags.c_contiguous:
        raise popart_exception(
            f"{owner} is unable to use the numpy {role} array for tensor '{name}' as it is not "
            "c-contiguous. Convert it with numpy.ascontiguousarray()."
        )
    if role == "output" and not array.flags.writeable:
        raise popart_exception(f"{owner} cannot write tensor '{name}' to a read-only array.")
    return array


class IStepIO(abc.ABC):
    """The base of PyStepIO and PyStepIOCallback."""

    _interactive = False
    """Whether a batch's inputs may depend on the results of the batch before."""

    @abc.abstractmethod
    def _check(
        self, inputs: Mapping[str, Stream], outputs: Mapping[str, Stream], unused: Collection[str]
    ) -> None:
        """Raise for whatever can be known to be wrong before a run starts."""

    @abc.abstractmethod
    def _read(self, stream: Stream, count: int) -> np.ndarray:
        """The next ``count`` micro-batches, flat."""

    @abc.abstractmethod
    def _write(self, stream: Stream, rows: np.ndarray) -> None:
        """Deliver results: one row for each micro-batch."""


class PyStepIO(IStepIO):
    """Arrays for one run. They are not copied, so they can be refilled between runs."""

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, np.ndarray]) -> None:
        self._arrays = {
            role: {name: _usable("PyStepIO", role, name, x) for name, x in arrays.items()}
            for role, arrays in (("input", inputs), ("output", outputs))
        }
        self._offsets: dict[tuple[str, str], int] = {}
        self._asserts = True
        self._ignored: set[str] = set()

    def enableRuntimeAsserts(self, enabled: bool) -> None:
        """Without the size checks, arrays are rings: each run goes on where the last stopped."""
        self._asserts = bool(enabled)

    def _check(
        self, inputs: Mapping[str, Stream], outputs: Mapping[str, Stream], unused: Collection[str]
    ) -> None:
        if self._asserts:
            self._offsets.clear()
            for name in self._arrays["input"]:
                if name not in inputs and name not in unused:
                    raise popart_runtime_error(
                        f"The tensor '{name}' has been provided as one of the inputs to the "
                        f"stepIO, but the model's inputs are {list(inputs)}."
                    )
                if name not in inputs and name not in self._ignored:
                    self._ignored.add(name)
                    log.warn(f"'{name}' is a weight or an unused input, so its data is not read.")
            for name in self._arrays["output"]:
                if name not in outputs:
                    raise popart_runtime_error(
                        f"The tensor '{name}' has been provided as one of the outputs to the "
                        f"stepIO, but the anchors are {list(outputs)}."
                    )
        for role, streams in (("input", inputs), ("output", outputs)):
            for name, stream in streams.items():
                array = self._arrays[role].get(name)
                if array is None:
                    raise popart_runtime_error(f"No tensor {name} provided in PyStepIO's {role}s")
                stream.check_type(array)
                if array.size != stream.count * stream.size:
                    self._check_ring(role, stream, array.size)

    def _check_ring(self, role: str, stream: Stream, size: int) -> None:
        if self._asserts or not size or not stream.size or size % stream.size:
            batches, accumulation, replicas = stream.axes
            raise popart_runtime_error(
                f"Unexpected number of {role} elements for Tensor {stream.name}. Expected "
                f"{stream.count * stream.size}, but received {size}. One run takes {batches} "
                f"batches x {accumulation} accumulation steps x {replicas} replicas of shape "
                f"{list(stream.shape)}."
            )

    def _advance(self, role: str, stream: Stream, size: int) -> tuple[np.ndarray, Any]:
        """A flat array, and an index for its next ``size`` elements."""
        flat = stream.typed(self._arrays[role][stream.name])
        start = self._offsets.get((role, stream.name), 0)
        self._offsets[role, stream.name] = (start + size) % max(flat.size, 1)
        if start + size <= flat.size:
            return flat, slice(start, start + size)
        return flat, np.arange(start, start + size) % flat.size

    def _read(self, stream: Stream, count: int) -> np.ndarray:
        flat, index = self._advance("input", stream, count * stream.size)
        return flat[index]

    def _write(self, stream: Stream, rows: np.ndarray) -> None:
        flat, index = self._advance("output", stream, rows.size)
        flat[index] = rows.reshape(-1)


class PyStepIOCallback(IStepIO):
    """Functions that supply and receive one micro-batch of one tensor at a time.

    Nothing is prefetched: a batch's results are delivered before the next batch is asked for.
    """

    _interactive = True

    def __init__(
        self,
        input_callback: Callable[[str, bool], Any],
        input_complete_callback: Callable[[str], None],
        output_callback: Callable[[str], np.ndarray],
        output_complete_callback: Callable[[str], None],
    ) -> None:
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    def _check(
        self, inputs: Mapping[str, Stream], outputs: Mapping[str, Stream], unused: Collection[str]
    ) -> None:
        """Each array is checked when a callback returns it."""

    def _flat(self, role: str, stream: Stream, array: Any) -> np.ndarray:
        if array is None:
            raise popart_runtime_error(f"The {role} callback gave no array for {stream.name}.")
        array = _usable("PyStepIOCallback", role, stream.name, array)
        stream.check_type(array)
        if array.size < stream.size:
            raise popart_runtime_error(
                f"The {role} callback gave {array.size} elements for {stream.name}, which has "
                f"shape {list(stream.shape)}."
            )
        return stream.typed(array)[: stream.size]

    def _read(self, stream: Stream, count: int) -> np.ndarray:
        rows = []
        for _ in range(count):
            rows.append(self._flat("input", stream, self._input(stream.name, False)).copy())
            self._input_complete(stream.name)
        return rows[0] if count == 1 else np.concatenate(rows)

    def _write(self, stream: Stream, rows: np.ndarray) -> None:
        for row in rows:
            self._flat("output", stream, self._output(stream.name))[:] = row
            self._output_complete(stream.name)


class IWeightsIO:
    """The base of PyWeightsIO."""

    _arrays: Mapping[str, np.ndarray]


class PyWeightsIO(IWeightsIO):
    """Arrays, by name, for ``readWeights`` to fill or ``writeWeights`` to take."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self._arrays = {n: _usable("PyWeightsIO", "weight", n, x) for n, x in weights.items()}
