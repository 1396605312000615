"""``torch.distributed``'s functional collectives, over all processes, as traceable calls."""

import torch
import torch.distributed._functional_collectives  # Registers the operators' fake kernels.
from torch import Tensor

_ops = torch.ops._c10d_functional


def _world() -> str:
    group = torch.distributed.group.WORLD
    return "0" if group is None else group.group_name


def all_reduce(x: Tensor) -> Tensor:
    return _ops.wait_tensor(_ops.all_reduce(x.contiguous(), "sum", _world()))


def reduce_scatter(x: Tensor, processes: int) -> Tensor:
    """This process's share of the first axis of the sum."""
    return _ops.wait_tensor(_ops.reduce_scatter_tensor(x.contiguous(), "sum", processes, _world()))


def all_gather(x: Tensor, processes: int) -> Tensor:
    """Every process's ``x``, joined along the first axis."""
    return _ops.wait_tensor(_ops.all_gather_into_tensor(x.contiguous(), processes, _world()))
