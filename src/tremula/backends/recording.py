"""Writes down what a kernel's Python function does, as the words that ``replay.h`` reads."""

import ctypes
import enum
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula._torch.watching import watching
from tremula.backends.encoding import Words, each
from tremula.kernels.library import IMPLEMENTATIONS, INTERCEPTOR

aten = torch.ops.aten
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)
_COPIES = (aten.clone, aten._to_copy)
_MOST_INTEGERS, _MOST_REALS = 40, 8


class _Kind(enum.IntEnum):
    MAKE, ZERO, COPY, CALL = range(4)


class Recorder:
    def __init__(self, driver: ctypes.PyDLL, inputs: Sequence[Tensor]) -> None:
        self._driver, self._repeatable = driver, True
        self._inputs = [x.detach() for x in inputs]  # Distinct objects, even if two are one tensor.
        self._bases = list(self._inputs)
        self._origins = {id(x): (base, x) for base, x in enumerate(self._bases)}
        """Of each tensor, which is kept so that its id stays its own."""
        self._addresses: dict[int, list[Words]] = {}
        """Those that the function has asked for, perhaps to put them in a structure."""
        self._operations: list[Words] = []

    def run(self, function: Callable[[list[Tensor]], list[Tensor]]) -> list[Tensor]:
        token = INTERCEPTOR.set(self._call)
        try:
            with watching(self._operator, self._read, IMPLEMENTATIONS):
                return function(self._inputs)
        finally:
            INTERCEPTOR.reset(token)

    def words(self, results: Sequence[Tensor]) -> Words | None:
        """None if the call cannot be repeated."""
        words = each(self._view, self._inputs) + each(self._view, results)
        return words + each(list, self._operations) if self._repeatable else None

    def _operator(self, operator: Any, operands: Sequence[Any], result: Any) -> None:
        family = operator.overloadpacket
        if operator.is_view or family is aten._unsafe_view:
            for view in result if isinstance(result, list | tuple) else [result]:
                self._origins[id(view)] = (self._base(operands[0]), view)
        elif family in (*_EMPTY, *_ZEROS, *_COPIES):
            self._origins[id(result)] = (len(self._bases), result)
            self._bases.append(result)
            self._add(_Kind.MAKE, result)
        elif family not in (aten.zero_, aten.copy_):
            self._repeatable = False
        if family in (*_ZEROS, aten.zero_):
            self._add(_Kind.ZERO, result)
        elif family in (*_COPIES, aten.copy_):
            self._add(_Kind.COPY, result, operands[family is aten.copy_])

    def _read(self, x: Tensor, address: int | None) -> None:
        """The function has asked for a tensor's address, or else for its values."""
        if address is None:
            self._repeatable = False
        elif address:
            self._addresses.setdefault(address, []).append(self._pointer(x))

    def _add(self, kind: _Kind, *tensors: Tensor) -> None:
        self._operations.append([kind, 0, *each(self._view, tensors), 0, 0])

    def _call(self, function: Any, arguments: Sequence[Any], passed: Sequence[Any]) -> None:
        pairs = zip(function.argtypes, arguments, strict=True)
        before = [self._contents(x) if kind is ctypes.c_void_p else [] for kind, x in pairs]
        function(*passed)
        integers: list[Words] = []
        reals: Words = []
        for kind, x, given, held in zip(function.argtypes, arguments, passed, before, strict=True):
            if kind is ctypes.c_double:
                reals += struct.unpack("q", struct.pack("d", x))
            elif kind is ctypes.c_int64:
                integers.append([-1, int(x), 0, 0])
            else:
                number = given if isinstance(given, int) else 0
                word = self._pointer(x) if number and isinstance(x, Tensor) else [-1, number]
                integers.append([*word, *held, *self._contents(x)])
        self._repeatable &= len(integers) <= _MOST_INTEGERS and len(reals) <= _MOST_REALS
        address = ctypes.cast(function, ctypes.c_void_p).value or 0
        self._operations.append([_Kind.CALL, address, 0, *each(list, integers), len(reals), *reals])

    def _contents(self, argument: Any) -> Words:
        """Of an array or a structure. Other pointers have none."""
        if argument is None or isinstance(argument, Tensor | int):
            return [0]
        data = bytes(getattr(argument, "_obj", argument))  # That is what ``byref`` points to.
        return each(self._word, memoryview(data + bytes(-len(data) % 8)).cast("q"))

    def _word(self, number: int) -> Words:
        first, *others = self._addresses.get(number, [[-1, number]])
        self._repeatable &= all(other == first for other in others)  # Or two inputs overlap.
        return first

    def _base(self, x: Tensor) -> int:
        self._repeatable &= id(x) in self._origins
        return self._origins.get(id(x), (0,))[0]

    def _pointer(self, x: Tensor) -> Words:
        base = self._base(x)
        start = self._bases[base].storage_offset() * self._bases[base].element_size()
        return [base, int(x.storage_offset() * x.element_size() - start)]

    def _view(self, x: Tensor) -> Words:
        base, offset = self._pointer(x)
        self._repeatable &= x.dtype == self._bases[base].dtype
        dtype = self._driver[f"aoti_torch_dtype_{str(x.dtype).removeprefix('torch.')}"]()
        return [base, offset // x.element_size(), dtype, x.dim(), *x.shape, x.dim(), *x.stride()]
