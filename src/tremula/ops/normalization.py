"""Group normalisation with the IPU's other choice of groups."""

import torch
from torch import Tensor


def gather_groups(x: Tensor, axis: int, groups: int) -> Tensor:
    """Reorder an axis so that the channels that lay ``groups`` apart are neighbours."""
    return x.unflatten(axis, (-1, groups)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def strided_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """``torch.group_norm``, but channel ``c`` is in group ``c % num_groups``."""
    weight, bias = (None if x is None else gather_groups(x, 0, num_groups) for x in (weight, bias))
    normal = torch.group_norm(gather_groups(input, 1, num_groups), num_groups, weight, bias, eps)
    return gather_groups(normal, 1, input.shape[1] // num_groups)
