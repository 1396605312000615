"""Values that pass the checks of ``transforms/checks``, for a branch that is not taken."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tremula._torch.tracing import map_tensors

aten = torch.ops.aten
_INDICES = dict.fromkeys(("index", "indices", "target", "targets", "offsets", "sorter", "info"), 0)
_INTEGERS = _INDICES | {"pivots": 1, "LU_pivots": 1}
"""For any operator's integer arguments of these names."""


def _all_in_first(parts: Tensor, total: int) -> Tensor:
    return (torch.arange(parts.shape[-1]) == 0) * total


_SPECIAL: dict[Any, dict[str, float | Callable[[dict[str, Any]], Tensor]]] = {
    **{op: {"other": 1} for op in (aten.div, aten.floor_divide, aten.remainder, aten.fmod)},
    **{op: {"other": 1} for op in (aten.div_, aten.floor_divide_, aten.remainder_, aten.fmod_)},
    **{op: {"self": 1} for op in (aten.multinomial, aten.linalg_eig, aten._linalg_eigvals)},
    aten._linalg_svd: {"A": 1},
    aten.binary_cross_entropy: {"self": 0.5, "target": 0.5},
    aten.bernoulli: {"self": 0.5, "p": 0.5},
    aten.bernoulli_: {"p": 0.5},
    aten.normal: {"std": 1},
    aten.repeat_interleave: {
        "repeats": lambda a: _all_in_first(a["repeats"], a["output_size"] or 0)
    },
    aten.segment_reduce: {
        "lengths": lambda a: _all_in_first(a["lengths"], a["data"].shape[a["axis"]])
    },
}


def harmless(op: Any, arguments: dict[str, Any], name: str, taken: Tensor) -> Any:
    """The argument ``name`` if the branch is ``taken``, and otherwise a value that passes."""
    special = _SPECIAL.get(op.overloadpacket, {})

    def replace(x: Tensor) -> Tensor:
        if name not in special and x.dtype not in (torch.int32, torch.int64):
            return x
        safe = special[name] if name in special else _INTEGERS[name]
        stand_in = safe(arguments) if callable(safe) else torch.full((), safe, dtype=x.dtype)
        return torch.where(taken, x, stand_in.to(x.dtype))

    checked = name in special or name in _INTEGERS
    return map_tensors(replace, arguments[name]) if checked else arguments[name]
