"""Mends Inductor. If a name here moves, compiling raises, and so the user is warned."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from tremula._torch import versions

_MOST_KEYS = 1024


@contextlib.contextmanager
def applied() -> Iterator[None]:
    boxing = _lists_of_sizes() if versions.RELEASE >= (2, 13) else contextlib.nullcontext()
    with (
        versions.compiling(),
        boxing,
        _stored_keys(),
        _indices_declared_before_use(),
        _users_that_do_not_read(),
    ):
        yield


@contextlib.contextmanager
def _stored_keys() -> Iterator[None]:
    """Store the steps of hashing a random key. Inductor would trace ``x`` twice in each
    ``x ^ (x >> 15)``, and so take exponential time over a chain of them."""
    from torch._inductor.lowering import lowerings

    xor = torch.ops.aten.bitwise_xor.Tensor
    lower = lowerings[xor]

    def lower_and_store(*operands: Any) -> Any:
        result = lower(*operands)
        if result.get_numel() <= _MOST_KEYS:
            result.realize()
        return result

    with mock.patch.dict(lowerings, {xor: lower_and_store}):
        yield


@contextlib.contextmanager
def _lists_of_sizes() -> Iterator[None]:
    """The C++ wrapper boxes a ``SymInt[]`` in a way that kernels refuse. Pass it through Python."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    name = "_compatible_with_cpp_boxed_dispatch"
    original = getattr(CppWrapperCpu, name)

    def may_box(op: Any) -> bool:
        return "SymInt[" not in str(op._schema) and original(op)

    with mock.patch.object(CppWrapperCpu, name, staticmethod(may_box)):
        yield


@contextlib.contextmanager
def _indices_declared_before_use() -> Iterator[None]:
    """A gather may not share a scatter's array of indices, which C++ declares only after it."""
    from torch._inductor.codegen.cpp import CppVecKernel

    original = CppVecKernel._load_or_store_non_contiguous

    def load_or_store(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        shared = dict(kernel.cse._cache)
        loaded = original(kernel, *args, **kwargs)
        if loaded is None:
            kernel.cse._cache = shared
        return loaded

    with mock.patch.object(CppVecKernel, "_load_or_store_non_contiguous", load_or_store):
        yield


def _users_that_do_not_read() -> contextlib.AbstractContextManager[object]:
    """Fusing outer loops raises for a buffer's user that only waits for it. Leave that buffer."""
    from torch._inductor.loop_body import LoopBody

    original = LoopBody.get_read_expr

    def index_read(body: Any, buffer: str) -> Any:
        return original(body, buffer) if body.get_all_read_expr(buffer) else None

    return mock.patch.object(LoopBody, "get_read_expr", index_read)
