"""Attention that keeps no scores, with the engine's own random numbers for dropout.

A program takes a block of queries or keys of one head, and goes along the other. So nothing is
summed atomically, and results repeat. A tensor is passed as its pointer and its five strides.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tremula._torch.cuda import uses_tf32
from tremula.ops import random_bits

_FIRST, _SECOND = map(tl.constexpr, random_bits.MULTIPLIERS)
_GRID = tl.constexpr(random_bits.GRID)
_HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def _place(batch, heads, length, BLOCK: tl.constexpr):
    """This program's lane, batch and head, and where its block starts."""
    blocks = tl.cdiv(length, BLOCK)
    head = (tl.program_id(0) // blocks).to(tl.int64)
    place = head // (batch * heads), head // heads % batch, head % heads
    return place, tl.program_id(0) % blocks * BLOCK


@triton.jit
def _at(x, place, rows, columns):
    return x[0] + place[0] * x[1] + place[1] * x[2] + place[2] * x[3] + rows * x[4] + columns * x[5]


@triton.jit
def _load(x, place, rows, length, depth, DEPTH: tl.constexpr):
    rows, columns = rows[:, None], tl.arange(0, DEPTH)[None, :]
    return tl.load(_at(x, place, rows, columns), (rows < length) & (columns < depth), 0.0)


@triton.jit
def _store(x, block, place, rows, length, depth):
    rows, columns = rows[:, None], tl.arange(0, block.shape[1])[None, :]
    tl.store(_at(x, place, rows, columns), block, (rows < length) & (columns < depth))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 15)


@triton.jit
def _boosts(seeds, place, rows, columns, sizes, numbers, FORM: tl.constexpr):
    """What dropout multiplies each weight by. The draws are those of ``random_bits.uniform``."""
    _, heads, _, queries, keys, _, _ = sizes
    _, _, threshold, boost = numbers
    seed = tl.load(seeds + place[0]).to(tl.uint32)
    step = (_mix(seed) >> 2) | 1
    first = ((place[1] * heads + place[2]) * queries + rows) * keys
    bits = _mix((first.to(tl.uint32) * step + seed) + columns.to(tl.uint32) * step)
    below = (bits >> 8).to(tl.float32) * _GRID < threshold
    return tl.where(below, boost, 0.0) if FORM[2] else tl.where(below, 0.0, boost)


@triton.jit
def _scores(products, bias, visible, place, rows, columns, sizes, numbers, FORM: tl.constexpr):
    """Also returns which scores depend on the products."""
    inside = (rows < sizes[3]) & (columns < sizes[4])
    if FORM[0]:
        inside &= columns <= rows
    scores, seen = products * numbers[0], inside
    if bias is not None:
        scores += tl.load(_at(bias, place, rows, columns), inside, 0.0).to(tl.float32)
    if visible is not None:
        seen = tl.load(_at(visible, place, rows, columns), inside, 0) != 0
        scores = tl.where(seen, scores, numbers[1])
    return tl.where(inside, scores, _HIDDEN), seen


@triton.jit
def _forward(
    result, statistics, query, key, value, bias, visible, seeds, sizes, numbers,
    FORM: tl.constexpr, PRECISION: tl.constexpr, DEPTH: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
):  # fmt: skip
    batch, heads, group, queries, keys, depth, value_depth = sizes
    place, first = _place(batch, heads, queries, OWN)
    shared, rows = (place[0], place[1], place[2] // group), first + tl.arange(0, OWN)
    q = _load(query, place, rows, queries, depth, DEPTH)
    top, total = tl.full([OWN], _HIDDEN, tl.float32), tl.zeros([OWN], tl.float32)
    sums = tl.zeros([OWN, DEPTH], tl.float32)
    for start in range(0, tl.minimum(keys, first + OWN) if FORM[0] else keys, OTHER):
        columns = start + tl.arange(0, OTHER)
        tile = rows[:, None], columns[None, :]
        k = _load(key, shared, columns, keys, depth, DEPTH)
        products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        scores, _seen = _scores(products, bias, visible, place, *tile, sizes, numbers, FORM)
        higher = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(higher == _HIDDEN, 0.0, higher)
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
        top, total = higher, total * decay + tl.sum(weights, 1)
        if seeds is not None:
            weights *= _boosts(seeds, place, *tile, sizes, numbers, FORM)
        v = _load(value, shared, columns, keys, value_depth, DEPTH)
        sums = tl.dot(weights.to(v.dtype), v, sums * decay[:, None], input_precision=PRECISION)
    inverse = tl.where(total == 0, 0.0 if FORM[1] else float("nan"), 1 / tl.maximum(total, 1e-30))
    _store(result, sums * inverse[:, None], place, rows, queries, value_depth)
    tl.store(_at(statistics, place, rows, 0), tl.where(top == _HIDDEN, 0.0, top), rows < queries)
    tl.store(_at(statistics, place, rows, 1), inverse, rows < queries)


@triton.jit
def _of_queries(
    of_query, of_scores, means, gradient, result, statistics,
    query, key, value, bias, visible, seeds, sizes, numbers,
    FORM: tl.constexpr, PRECISION: tl.constexpr, DEPTH: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
):  # fmt: skip
    """Also writes each query's weighted mean of its weights' gradients, for ``_of_keys``."""
    batch, heads, group, queries, keys, depth, value_depth = sizes
    place, first = _place(batch, heads, queries, OWN)
    shared, rows = (place[0], place[1], place[2] // group), first + tl.arange(0, OWN)
    q = _load(query, place, rows, queries, depth, DEPTH)
    g = _load(gradient, place, rows, queries, value_depth, DEPTH)
    mean = tl.sum(_load(result, place, rows, queries, value_depth, DEPTH).to(tl.float32) * g, 1)
    tl.store(_at(means, place, rows, 0), mean, rows < queries)
    top = tl.load(_at(statistics, place, rows, 0), rows < queries, 0.0)
    inverse = tl.load(_at(statistics, place, rows, 1), rows < queries, 0.0)
    sums = tl.zeros([OWN, DEPTH], tl.float32)
    for start in range(0, tl.minimum(keys, first + OWN) if FORM[0] else keys, OTHER):
        columns = start + tl.arange(0, OTHER)
        tile = rows[:, None], columns[None, :]
        k = _load(key, shared, columns, keys, depth, DEPTH)
        v = _load(value, shared, columns, keys, value_depth, DEPTH)
        products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        scores, seen = _scores(products, bias, visible, place, *tile, sizes, numbers, FORM)
        slopes = tl.dot(g, tl.trans(v), input_precision=PRECISION)
        if seeds is not None:
            slopes *= _boosts(seeds, place, *tile, sizes, numbers, FORM)
        weights = tl.exp(scores - top[:, None]) * inverse[:, None]
        slopes = tl.where(seen, weights * (slopes - mean[:, None]), 0.0)
        if of_scores is not None:
            tl.store(_at(of_scores, place, *tile), slopes, seen)
        sums = tl.dot(slopes.to(k.dtype), k, sums, input_precision=PRECISION)
    _store(of_query, sums * numbers[0], place, rows, queries, depth)


@triton.jit
def _of_keys(
    of_key, of_value, means, gradient, statistics,
    query, key, value, bias, visible, seeds, sizes, numbers,
    FORM: tl.constexpr, PRECISION: tl.constexpr, DEPTH: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
):  # fmt: skip
    """Here a tile has the keys as its first axis."""
    batch, heads, group, queries, keys, depth, value_depth = sizes
    shared, first = _place(batch, heads // group, keys, OWN)
    columns = first + tl.arange(0, OWN)
    k = _load(key, shared, columns, keys, depth, DEPTH)
    v = _load(value, shared, columns, keys, value_depth, DEPTH)
    of_k, of_v = tl.zeros([OWN, DEPTH], tl.float32), tl.zeros([OWN, DEPTH], tl.float32)
    for member in range(group):
        place = shared[0], shared[1], shared[2] * group + member
        for start in range(first if FORM[0] else 0, queries, OTHER):
            rows = start + tl.arange(0, OTHER)
            tile = rows[None, :], columns[:, None]
            q = _load(query, place, rows, queries, depth, DEPTH)
            g = _load(gradient, place, rows, queries, value_depth, DEPTH)
            top = tl.load(_at(statistics, place, rows, 0), rows < queries, 0.0)
            inverse = tl.load(_at(statistics, place, rows, 1), rows < queries, 0.0)
            mean = tl.load(_at(means, place, rows, 0), rows < queries, 0.0)
            products = tl.dot(k, tl.trans(q), input_precision=PRECISION)
            scores, seen = _scores(products, bias, visible, place, *tile, sizes, numbers, FORM)
            weights = tl.exp(scores - top[None, :]) * inverse[None, :]
            kept, slopes = weights, tl.dot(v, tl.trans(g), input_precision=PRECISION)
            if seeds is not None:
                boosts = _boosts(seeds, place, *tile, sizes, numbers, FORM)
                kept, slopes = weights * boosts, slopes * boosts
            of_v = tl.dot(kept.to(g.dtype), g, of_v, input_precision=PRECISION)
            slopes = tl.where(seen, weights * (slopes - mean[None, :]), 0.0)
            of_k = tl.dot(slopes.to(q.dtype), q, of_k, input_precision=PRECISION)
    _store(of_key, of_k * numbers[0], shared, columns, keys, depth)
    _store(of_value, of_v, shared, columns, keys, value_depth)


def _launch(
    kernel: Any, like: Tensor, tensors: Sequence[Tensor | None], operands: Sequence[Any]
) -> None:
    """With a program for each block of ``like``'s rows."""
    query, key, value, bias, visible, seeds, *settings = operands
    scale, causal, safe, fill, threshold, keeps_below, boost = settings
    _, batch, heads, queries, depth = query.shape
    key_heads, keys, value_depth = value.shape[2:]
    masks = [x if x is None else x.expand(*query.shape[:4], keys) for x in (bias, visible)]
    padded = max(triton.next_power_of_2(max(depth, value_depth)), 16)
    own, other = _blocks(kernel is _forward, padded * query.element_size())
    kernel[(like.shape[:3].numel() * triton.cdiv(like.shape[3], own),)](
        *(x if x is None else (x, *x.stride()) for x in (*tensors, query, key, value, *masks)),
        None if seeds is None else seeds.long().contiguous(),
        (batch, heads, heads // key_heads, queries, keys, depth, value_depth),
        tuple(map(float, (scale, fill, threshold, boost))),
        FORM=(causal, safe, keeps_below),
        PRECISION="tf32x3" if query.dtype == torch.float32 and not uses_tf32() else "tf32",
        **{"DEPTH": padded, "OWN": own, "OTHER": other, "num_warps": 4, "num_stages": 2},
    )


def _blocks(forward: bool, row_bytes: int) -> tuple[int, int]:
    """A program's own rows, and the other side's at a time: about the most that registers hold."""
    if row_bytes > 256:
        return 32, 16
    other = 32 if row_bytes > 128 else 64
    return 64, other if forward else other // 2


def forward(results: Sequence[Tensor], *operands: Any) -> None:
    _launch(_forward, operands[0], results, operands)


def backward(
    results: Sequence[Tensor],
    gradient: Tensor,
    result: Tensor,
    statistics: Tensor,
    biased: bool,
    *operands: Any,
) -> None:
    of_query, of_key, of_value, of_scores = results
    means = statistics.new_empty((*statistics.shape[:4], 1))
    tensors = [of_query, of_scores if biased else None, means, gradient, result, statistics]
    _launch(_of_queries, of_query, tensors, operands)
    _launch(_of_keys, of_key, [of_key, of_value, means, gradient, statistics], operands)
