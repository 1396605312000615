"""Turns a small routine into one C function of plain pointers.

Inductor's own wrapper makes a tensor for every buffer and view, which takes a small model
longer than its arithmetic. Shapes are static, so we run the wrapper once on stand-ins, give
each buffer a fixed place in one arena, and write down the calls that it makes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import fx

from tremula._torch.inductor import Generated
from tremula.graph import Spec, namespace_of, new_bytes, value

aten = torch.ops.aten
HEADER = Path(__file__).with_name("product.h")
_LARGEST_VALUE = 2**18
"""In bytes. A flat routine has one thread, so no operator may be worth sharing out."""
_MOST_BYTES = 64 * 2**20
"""Of all a routine's intermediate values. Its arena, which stays allocated, is far smaller."""
_MOST_MULTIPLICATIONS = 2**20
"""Above this, BLAS and its threads win."""
_LONGEST_SUM = 2048
"""A product keeps a panel this long on the stack."""
_ALIGNMENT = 64


class NotFlat(Exception):
    """The routine calls something that needs real tensors."""


def is_small(graph: fx.Graph) -> bool:
    """Whether flattening would pay, and is likely to work."""
    for node in graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default, aten.bmm.default):
            left, right = map(value, node.args[-2:])
            if not 0 < left.numel() * right.shape[-1] <= _MOST_MULTIPLICATIONS:
                return False
            if left.dtype != torch.float32 or left.shape[-1] > _LONGEST_SUM:
                return False
        elif namespace_of(node) not in ("aten", "prims") or any(
            word in str(node.target) for word in ("convolution", "attention")
        ):
            return False
    sizes = list(map(new_bytes, graph.nodes))
    return max(sizes) <= _LARGEST_VALUE and sum(sizes) <= _MOST_BYTES


@dataclass(frozen=True)
class _View:
    argument: int
    offset: int
    """In bytes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def pointer(self, kind: str = "float*") -> str:
        return f"({kind})(arguments[{self.argument}] + {self.offset})"

    def reinterpret(
        self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0
    ) -> "_View":
        start = self.offset + offset * self.dtype.itemsize
        return _View(self.argument, start, shape, strides, self.dtype)


class _Recorder:
    def __init__(self, arena: int) -> None:
        self._arena = arena
        self.size = 0
        self.lines: list[str] = []

    def allocate(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> _View:
        last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        view = _View(self._arena, self.size, shape, strides, dtype)
        self.size += math.ceil((last + 1) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
        return view

    def kernel(self, name: str, kinds: Sequence[str]) -> Callable[..., None]:
        def call(*views: _View) -> None:
            pointers = (view.pointer(kind) for view, kind in zip(views, kinds, strict=True))
            self.lines.append(f"{name}({', '.join(pointers)});")

        return call

    def product(self, left: _View, right: _View, out: _View) -> None:
        """``mm``, or ``bmm``."""
        views, (*batch, rows, inner) = (left, right, out), left.shape
        if out.dtype != torch.float32 or not 0 < inner <= _LONGEST_SUM:
            raise NotFlat
        strides = ", ".join(f"Strides<{v.strides[-2]}, {v.strides[-1]}>" for v in views)
        operands = ", ".join(f"{v.pointer()} + i * {v.strides[0]}" for v in views)
        self.lines.append(
            f"for (long i = 0; i < {math.prod(batch)}; ++i) "
            f"product<{rows}, {out.shape[-1]}, {inner}, {strides}>({operands});"
        )


def translate(generated: Generated, arguments: Sequence[Spec]) -> tuple[str, int]:
    """The C++ source, and the bytes of arena to pass after the arguments and constants."""
    if not generated.operators <= {"extern_kernels.mm", "extern_kernels.bmm"}:
        raise NotFlat
    specs = [*arguments, *map(Spec.of, generated.constants.values())]
    views = [_View(i, 0, s.shape, s.stride(), s.dtype) for i, s in enumerate(specs)]
    recorder = _Recorder(arena=len(views))
    dtypes = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
    names = {
        **{name: recorder.kernel(name, kinds) for name, (kinds, _) in generated.kernels.items()},
        **dict(zip(generated.constants, views[len(arguments) :], strict=True)),
        "empty_strided_cpu": recorder.allocate,
        "reinterpret_tensor": _View.reinterpret,
        "extern_kernels": SimpleNamespace(mm=recorder.product, bmm=recorder.product),
        "torch": SimpleNamespace(**dtypes),
    }
    generated.run(names, views[: len(arguments)])
    sources = [source for _, source in generated.kernels.values()]
    body = "\n".join(["using namespace tremula;", *recorder.lines])
    entry = f'extern "C" void tremula_routine(char* const* arguments) {{\n{body}\n}}'
    parts = ["#include <torch/csrc/inductor/cpp_prefix.h>", HEADER.read_text(), *sources, entry]
    return "\n".join(parts), recorder.size
