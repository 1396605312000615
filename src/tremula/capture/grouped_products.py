"""The products of a mixture of experts: each run of rows meets a matrix of its own.

ATen's operator computes in any type, but can be traced only in bfloat16.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tremula.ops.primitives import define, primitives


def _runs(ends: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))


def _products(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    result = rows.new_zeros(len(rows), matrices.shape[2])
    for run, matrix in zip(_runs(ends), matrices, strict=True):
        torch.mm(rows[run], matrix, out=result[run])
    return result


def _outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    result = _empty_outer_products(left, right, ends)
    for run, matrix in zip(_runs(ends), result, strict=True):
        torch.mm(left[run].T, right[run], out=matrix)
    return result


def _empty_products(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(len(rows), matrices.shape[2])


def _empty_outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(len(ends), left.shape[1], right.shape[1])


_SCHEMA, _TAGS = "(Tensor left, Tensor right, Tensor ends) -> Tensor", (torch.Tag.cudagraph_unsafe,)
define(f"grouped_products{_SCHEMA}", _empty_products, _products, _TAGS)
define(f"grouped_outer_products{_SCHEMA}", _empty_outer_products, _outer_products, _TAGS)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        context.save_for_backward(rows, matrices, ends)
        return primitives.grouped_products(rows, matrices, ends)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, matrices, ends = context.saved_tensors
        if matrices.is_contiguous():
            of_matrices = primitives.grouped_outer_products(rows, gradient, ends)
        else:  # A linear layer's weight, transposed. Its gradient is laid out as it is.
            of_matrices = primitives.grouped_outer_products(gradient, rows, ends).mT
        return primitives.grouped_products(gradient, matrices.mT, ends), of_matrices, None


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """``rows[ends[i - 1] : ends[i]] @ matrices[i]`` for each ``i``, one after another."""
    if matrices.shape[:2] != (*ends.shape, rows.shape[1]) or rows.dtype != matrices.dtype:
        raise RuntimeError(
            f"grouped_mm cannot multiply {rows.dtype}{list(rows.shape)}, in {list(ends.shape)} "
            f"groups, by {matrices.dtype}{list(matrices.shape)}."
        )
    return _Products.apply(rows, matrices, ends)
