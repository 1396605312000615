"""Operators that exist only inside a Program. Lowering gives them their meaning."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

library = torch.library.Library("tremula", "DEF")


def define(
    schema: str,
    shapes: Callable[..., Any],
    kernel: Callable[..., Any] | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    """Declare an operator. ``shapes`` gives only the shapes and types of its results."""
    name = library.define(schema, tags=tags)
    library.impl(name, shapes, "Meta")
    if kernel is not None:
        library.impl(name, kernel, "CompositeExplicitAutograd")


def _batch_norm(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    mean = x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    return torch.empty_like(x), mean, torch.empty_like(mean)


# Normalises by the batch's own statistics; also returns its mean and biased variance.
define(
    "batch_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)",
    _batch_norm,
)
# Returns `values`; a gradient rule maps their gradients, and `captured`, to those of `inputs`.
define(
    "with_gradient(Tensor[] values, Tensor[] inputs, Tensor[] captured, int rule) -> Tensor[]",
    lambda values, *_: [torch.empty_like(tensor) for tensor in values],
)
# Returns x; its gradient becomes an output.
define("watch(Tensor x, int number) -> Tensor", lambda x, _: torch.empty_like(x))
define("sum_replicas(Tensor x, int size, int stride) -> Tensor", lambda x, *_: torch.empty_like(x))
define(
    "gather_replicas(Tensor x, int size, int stride) -> Tensor",
    lambda x, size, _: x.new_empty(size, *x.shape),
)
# The row that has this replica's position in its group.
define("own_row(Tensor x, int size, int stride) -> Tensor", lambda x, *_: x.new_empty(x.shape[1:]))
# The operand only gives the device.
define("replica_index(Tensor like) -> Tensor", lambda like: like.new_empty((), dtype=torch.int64))
# A loop's body lies between these two, so that transforms treat it as they do any other nodes.
# The first gives a token, the carried values, and one row of each sequence. The second gives the
# carried values after the last trip, and each item of all trips, stacked.
define(
    "loop_start(Tensor[] carried, Tensor[] sequences) -> Tensor[]",
    lambda carried, sequences: [
        sequences[0].new_empty(0),
        *(x.new_empty(x.shape) for x in carried),
        *(x.new_empty(x.shape[1:]) for x in sequences),
    ],
)
define(
    "loop_end(Tensor token, Tensor[] carried, Tensor[] items, int trips) -> Tensor[]",
    lambda _, carried, items, trips: [
        *(x.new_empty(x.shape) for x in carried),
        *(x.new_empty(trips, *x.shape) for x in items),
    ],
)
# One of two lists. What only the other needs may be left uncomputed.
define(
    "select(Tensor flag, Tensor[] then, Tensor[] otherwise) -> Tensor[]",
    lambda _, then, __: [x.new_empty(x.shape) for x in then],
)

primitives = torch.ops.tremula
