"""Finds the memory behind a chain of views."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tremula._torch.tracing import real_tensors
from tremula.graph import Graph, value
from tremula.kernels.elementwise.walks import inverse, walk_of

aten = torch.ops.aten
_UNCHANGED = {aten.detach.default, aten.alias.default}
_VIEWS = {
    *(aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.permute.default),
    *(aten.t.default, aten.transpose.int, aten.unsqueeze.default, aten.squeeze.default),
    *(aten.squeeze.dim, aten.squeeze.dims, aten.select.int, aten.slice.Tensor),
}
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int}


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def broadcast(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The strides with which it fills ``shape``."""
        own = (0 if size == 1 else x for size, x in zip(self.shape, self.strides, strict=True))
        return (0,) * (len(shape) - len(self.shape)) + tuple(own)


def dense_form(x: Tensor) -> Form:
    """With the strides of ``x``, unless they leave gaps or overlap."""
    return _dense(tuple(x.shape), x.stride())


def is_dense(x: Tensor) -> bool:
    """Whether its memory has just its values: no gaps, no overlaps, and no change of sign."""
    if x.layout != torch.strided or x.is_conj() or x.is_neg():
        return False
    return x.is_contiguous() or dense_form(x).strides == x.stride()


@functools.lru_cache(4096)
def _dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> Form:
    if 0 in shape or inverse(walk_of(zip(shape, strides, strict=True))) is None:
        with real_tensors():
            strides = torch.empty(shape, device="meta").stride()
    return Form(shape, strides)


@functools.lru_cache(4096)
def _view(form: Form, op: Any, args: tuple[Any, ...], part: int | None) -> Form | None:
    with real_tensors():
        memory = torch.empty(2**48, device="meta").as_strided(*form)
        try:
            view = op(memory, *args) if part is None else op(memory, *args)[part]
        except (RuntimeError, ValueError):  # It needs a copy.
            return None
    return Form(tuple(view.shape), view.stride(), int(view.storage_offset()))


class Storage:
    """Says which node owns each tensor's memory, and where in that memory the tensor lies.

    It replays the views: the strides that they were traced with may be those of a node that a
    kernel has since replaced.
    """

    def __init__(self, graph: Graph) -> None:
        self.views: dict[fx.Node, tuple[fx.Node, Form]] = {}
        """The views that it looks through. Any other counts as an owner."""
        for node in graph.nodes:
            source: Any = node.args if node.target is operator.getitem else (node, None)
            call, part = source
            op, args = call.target, call.args
            if op in _UNCHANGED:
                self.views[node] = self[args[0]]
            elif op in (_VIEWS if part is None else _SPLITS) and not call.kwargs:
                owner, form = self[args[0]]
                rest = tuple(tuple(x) if isinstance(x, list) else x for x in args[1:])
                if view := _view(form, op, rest, part):
                    self.views[node] = owner, view

    def __getitem__(self, node: Any) -> tuple[fx.Node, Form]:
        return self.views.get(node) or (node, dense_form(value(node)))

    def owns(self, node: fx.Node) -> bool:
        """False for a view that it looks through, and for a split into such views."""
        if node.target in _SPLITS:
            return not all(part in self.views for part in node.users)
        return node not in self.views

    def owner(self, node: fx.Node) -> fx.Node:
        return self.views[node][0] if node in self.views else node
