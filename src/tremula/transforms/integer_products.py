"""Products of integers on a GPU, where PyTorch has none. They wrap as a CPU's do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import value
from tremula.transforms.lanes import Lanes, Value, unwrap

aten = torch.ops.aten
_BITS = 16
_LONGEST = 2 ** (53 - 2 * _BITS)
"""float64 holds a sum of this many products of digits exactly."""


def _digits(x: Tensor) -> list[Tensor]:
    shifts = range(0, 8 * x.element_size(), _BITS)
    return [(x.long() >> shift & 2**_BITS - 1).double() for shift in shifts]


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right``, by long multiplication in float64."""
    axis, terms = max(right.dim() - 2, 0), []
    for rows, columns in zip(left.split(_LONGEST, -1), right.split(_LONGEST, axis), strict=True):
        ours, theirs = _digits(rows), _digits(columns)
        for i, a in enumerate(ours):
            terms += [(a @ b).long() << _BITS * j for j, b in enumerate(theirs[: len(ours) - i], i)]
    return sum(terms[1:], terms[0]).to(left.dtype)


def _lower(lanes: Lanes, node: fx.Node, a: dict[str, Any]) -> Value | None:
    operands, dtype = (
        [x for name, x in a.items() if name not in ("alpha", "beta")],
        value(node).dtype,
    )
    if dtype.is_floating_point or dtype.is_complex or not unwrap(operands[-1]).is_cuda:
        return None

    def multiply(*tensors: Tensor) -> Tensor:
        product = exact_product(*tensors[-2:])
        product = product.sum(0, dtype=dtype) if node.target is aten.addbmm.default else product
        if len(tensors) == 2:
            return product
        return tensors[0] * int(a["beta"]) + product * int(a["alpha"])

    return lanes.map(multiply, *operands)


_PRODUCTS = (
    aten.mm,
    aten.bmm,
    aten.mv,
    aten.dot,
    aten.addmm,
    aten.addmv,
    aten.addbmm,
    aten.baddbmm,
)
RULES: dict[Any, Callable[..., Any]] = {family.default: _lower for family in _PRODUCTS}
