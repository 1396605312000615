"""Step: one operator, as a loop that reads memory, evaluates terms, and writes or sums them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels.elementwise import formulas, row_formulas
from tremula.kernels.elementwise.rotations import as_turn
from tremula.kernels.elementwise.storage import Form, Storage, dense_form
from tremula.kernels.elementwise.terms import Term, rounded, term
from tremula.kernels.elementwise.walks import Walk, walk_of
from tremula.kernels.random_numbers import as_uniform
from tremula.kernels.rows import arguments, results

aten = torch.ops.aten
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SUMS = {aten.sum.default, aten.sum.dim_IntList}
_MEANS = {aten.mean.default, aten.mean.dim}
_RANGES = {aten.arange.default, aten.arange.start}
_SCALINGS = {aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar}
_ELEMENT_WISE = {
    *(*formulas.ARITHMETIC, *formulas.COMPARISONS, *formulas.MOVES),
    *(*formulas.LOGIC, *formulas.INTEGERS),
}
_HASH_PASSES = 40
"""What PyTorch's operators move to draw a number, in multiples of its size."""


class Read(NamedTuple):
    owner: fx.Node | None
    """None reads the offset itself."""
    offset: int
    walk: Walk


class Write(NamedTuple):
    node: fx.Node
    walk: Walk
    term: Term
    divisor: int | None = None
    """If given, the terms that meet one element are summed, and divided by this."""


@dataclass(frozen=True, eq=False)
class Step:
    node: fx.Node
    size: int
    reads: Sequence[Read]
    writes: Sequence[Write]
    row: int | None = None
    """The length of the innermost loop, if the terms reduce over it."""
    extra_bytes: int = 0
    """What PyTorch moves, or takes the time to, besides the operands and the results."""
    inner: Sequence[fx.Node] = ()
    """Other operators that it stands for, and that would be steps or read their results."""


class _Loop:
    """Over ``shape``, with its axes in the order of ``strides``."""

    def __init__(self, storage: Storage, shape: Sequence[int], strides: Sequence[int]) -> None:
        self._storage, self._shape = storage, tuple(shape)
        self._order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        self.size = math.prod(shape)

    def _walk(self, form: Form) -> Walk:
        strides = form.broadcast(self._shape)
        return walk_of((self._shape[axis], strides[axis]) for axis in self._order)

    def read(self, node: fx.Node) -> Read:
        return self.read_at(*self._storage[node])

    def read_at(self, owner: fx.Node, form: Form) -> Read:
        return Read(owner, form.offset, self._walk(form))

    def write(self, node: fx.Node, result: Term, divisor: int | None = None) -> Write:
        return Write(node, self._walk(dense_form(value(node))), result, divisor)

    def write_sum(self, node: fx.Node, axes: Sequence[int], result: Term, divisor: int) -> Write:
        form, rank = dense_form(value(node)), len(self._shape)
        strides = list(form.strides)
        for axis in sorted(axes) if len(strides) < rank else ():
            strides.insert(axis, 0)
        shape = tuple(1 if axis in axes else self._shape[axis] for axis in range(rank))
        return Write(node, self._walk(Form(shape, tuple(strides))), result, divisor)


@functools.cache
def _read(position: int) -> Term:
    return Term("read", detail=position)


class _Tensor(NamedTuple):
    dtype: torch.dtype


@functools.lru_cache(4096)
def _formula(op: Any, dtype: torch.dtype, given: tuple[Any, ...], _spelling: str) -> Term | None:
    """``_spelling`` keeps apart the arguments that compare equal, such as 0 and -0.0."""
    types = [x.dtype for x in given if isinstance(x, _Tensor)]
    positions = iter(range(len(types)))
    operands = [_read(next(positions)) if isinstance(x, _Tensor) else x for x in given]
    floats, cast = {*types} - {torch.bool}, op in (aten._to_copy.default, aten.copy.default)
    if floats == {torch.int32}:
        if op is aten._to_copy.default and dtype in FLOATS:
            return rounded(Term("int_to_float", operands[0]), dtype)
        formula = formulas.INTEGERS.get(op) if {dtype, *types} == floats else None
    elif not floats.issubset(FLOATS) or any(isinstance(x, complex) for x in given):
        return None
    elif dtype in FLOATS:
        formula = formulas.ARITHMETIC.get(op) or formulas.MOVES.get(op)
        # Some of PyTorch's kernels round a scalar to a narrow type first, and some do not.
        exact = floats <= {dtype} and all(_is_exact(x, dtype) for x in given)
        if not (exact or cast or op in _SCALINGS or dtype == torch.float32):
            return None
    elif dtype == torch.bool and floats:
        exact = len(floats) == 1 and all(_is_exact(x, *floats) for x in given)
        formula = formulas.COMPARISONS.get(op) if exact else None
    elif dtype == torch.bool:
        operands = [bool(x) if isinstance(x, int | float) else x for x in operands]
        formula = formulas.LOGIC.get(op) or formulas.MOVES.get(op)
    else:
        return None
    result = formula(*operands) if formula else None
    return None if result is None else rounded(term(result), dtype)


def _is_exact(x: Any, dtype: torch.dtype) -> bool:
    """Whether rounding an argument to ``dtype`` is the same as rounding it to float32."""
    if dtype == torch.float32 or not isinstance(x, int | float):
        return True
    return torch.tensor(float(x), dtype=dtype).item() == x


def _element_wise(storage: Storage, node: fx.Node) -> Step | None:
    named = arguments(node).values()
    given = tuple(
        _Tensor(value(x).dtype) if isinstance(x, fx.Node) else None if isinstance(x, list) else x
        for x in named
    )
    result = _formula(node.target, value(node).dtype, given, repr(given))
    if result is None:
        return None
    loop = _Loop(storage, *dense_form(value(node))[:2])
    reads = [loop.read(x) for x in named if isinstance(x, fx.Node)]
    extra = 4 * loop.size * (node.target in formulas.SLOW_IN_PYTORCH)
    return Step(node, loop.size, reads, [loop.write(node, result)], None, extra)


def _uniform(storage: Storage, node: fx.Node) -> Step | None:
    if not (drawn := as_uniform(node)):
        return None
    loop = _Loop(storage, *dense_form(value(node))[:2])
    reads = [
        loop.read(drawn.counter)._replace(owner=None),
        *map(loop.read, (drawn.step, drawn.key)),
    ]
    result = Term("uniform", *map(_read, range(3)))
    return Step(
        node, loop.size, reads, [loop.write(node, result)], None, _HASH_PASSES * 4 * loop.size
    )


def _turn(storage: Storage, node: fx.Node) -> Step | None:
    x = value(node)
    if x.dtype not in FLOATS or not (turn := as_turn(storage, node)):
        return None
    loop = _Loop(storage, x.shape, [*turn.form.strides[:-1], -1])
    reads = [loop.read_at(turn.owner, turn.form)]
    writes = [loop.write(node, Term("turn", _read(0)) * turn.sign)]
    extra = len(turn.inner) * loop.size * x.itemsize
    return Step(node, loop.size, reads, writes, x.shape[-1], extra, turn.inner)


def _range(node: fx.Node) -> Step | None:
    first, size = arguments(node).get("start", 0), value(node).numel()
    if value(node).dtype != torch.int32 or not isinstance(first, int):
        return None
    walk = walk_of([(size, 1)])
    return Step(node, size, [Read(None, first, walk)], [Write(node, walk, _read(0))])


def _sum(storage: Storage, node: fx.Node) -> Step | None:
    named = arguments(node)
    x, dtype = value(named["self"]), value(node).dtype
    if dtype not in FLOATS or x.dtype not in (dtype, torch.bool) or x.numel() < 2:
        return None
    axes = [axis % x.dim() for axis in named.get("dim") or range(x.dim())]
    loop = _Loop(storage, *storage[named["self"]][1][:2])
    divisor = math.prod(x.shape[axis] for axis in axes) if node.target in _MEANS else 1
    write = loop.write_sum(node, axes, _read(0), divisor)
    return Step(node, loop.size, [loop.read(named["self"])], [write])


def _over_rows(storage: Storage, node: fx.Node) -> Step | None:
    rule, named = row_formulas.RULES[node.target], arguments(node)
    tensors = {name: x for name, x in named.items() if isinstance(x, fx.Node)}
    nodes = results(node) if isinstance(value(node), tuple | list) else {0: node}
    first = next(iter(tensors.values()))
    shape = value(first).shape
    if not shape or any(value(x).dtype not in FLOATS for x in (*tensors.values(), *nodes.values())):
        return None
    if "dim" in named:
        axes = [named["dim"] % len(shape)]
    else:
        axes = list(range(len(shape) - len(named["normalized_shape"]), len(shape)))
    others = [axis for axis in range(len(shape)) if axis not in axes]
    row, strides = math.prod(shape[axis] for axis in axes), storage[first][1].strides
    if row < 2 or 0 in shape:
        return None
    loop = _Loop(storage, shape, [-1 if a in axes else x for a, x in enumerate(strides)])
    terms = rule.formula(row, **named | {name: _read(at) for at, name in enumerate(tensors)})
    writes = [
        loop.write_sum(x, others, terms[at], 1)
        if at in rule.summed
        else loop.write(x, rounded(terms[at], value(x).dtype))
        for at, x in nodes.items()
    ]
    reads = [loop.read(x) for x in tensors.values()]
    return Step(node, loop.size, reads, writes, row, rule.extra_passes * 4 * loop.size)


def step_of(storage: Storage, node: fx.Node) -> Step | None:
    op = node.target
    if op in row_formulas.RULES:
        return _over_rows(storage, node)
    if op in _SUMS or op in _MEANS:
        return _sum(storage, node)
    if not isinstance(value(node), Tensor) or value(node).numel() < 2:
        return None
    if op in _RANGES:
        return _range(node)
    if op in (aten.cat.default, aten.add.Tensor) and (step := _turn(storage, node)):
        return step
    if op not in _ELEMENT_WISE:
        return None
    return _uniform(storage, node) or _element_wise(storage, node)
