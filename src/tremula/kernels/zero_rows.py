"""Products that leave out rows of zeros.

A token that the loss does not depend on has a gradient of exactly zero. For padding that holds in
every layer, and for a token with an ignored label in the last. Which they are is known only at
run time, so each large product looks, at the cost of a cache line for each row.
"""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from tremula.kernels.library import Library
from tremula.kernels.rows import BYTE, CALL, MULTIPLICATION

LIBRARY = Library("zero_rows.cpp")
Multiply = Callable[[Tensor, Tensor, Tensor, Tensor | None], object]
"""Sets its first operand to ``left @ right + addend``."""

_LEAST_WORK = 15 * CALL / MULTIPLICATION
"""The multiplications for each thread, beside which looking costs next to nothing."""


def _sorted_rows(x: Tensor, other: int) -> tuple[Tensor, int] | None:
    """The rows with the live ones first, and their number, if leaving out the rest saves time.

    Each row meets ``other`` columns of the other operand.
    """
    rows, columns = x.shape
    # A row that stays is copied, and so is its counterpart.
    gain, cost = columns * other * MULTIPLICATION, 8 * (columns + other) * BYTE
    if x.stride(1) != 1 or gain < 2 * cost:
        return None
    order, live = torch.empty(rows, dtype=torch.int64), ctypes.c_int64()
    LIBRARY.sort_rows(rows, columns, x, x.stride(0), order, ctypes.byref(live))
    return (order, live.value) if (rows - live.value) * gain > rows * cost + 3 * CALL else None


def multiplied_without_zeros(
    multiply: Multiply, result: Tensor, left: Tensor, right: Tensor, addend: Tensor | None
) -> bool:
    """Does the product and returns True, if enough of it can be left out."""
    work = left.numel() * right.shape[-1] / torch.get_num_threads()
    if work < _LEAST_WORK or left.dim() != 2 or left.is_meta:
        return False
    if found := _sorted_rows(left, right.shape[1]):
        order, live = found
        # One row of zeros stands for all, as it must still meet any NaN on the right.
        some = result.new_empty((live + 1, result.shape[1]))
        multiply(some, left.index_select(0, order[: live + 1]), right, None)
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order)))
        if addend is None:
            torch.index_select(some, 0, places.clamp_(max=live), out=result)
        else:
            torch.add(addend, some.index_select(0, places.clamp_(max=live)), out=result)
        return True
    if left.stride(0) != 1 or right.stride(1) != 1:
        return False
    # A weight's gradient, which sums over the tokens.
    for gradient, other in (left.T, right), (right, left.T):
        if (found := _sorted_rows(gradient, other.shape[1])) and other.sum().isfinite():
            terms = found[0][: found[1]]
            multiply(result, left.T.index_select(0, terms).T, right.index_select(0, terms), addend)
            return True
    return False
