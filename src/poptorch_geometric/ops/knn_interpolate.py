import torch
from torch import Tensor

from poptorch_geometric.ops._search import closest


def knn_interpolate(
    x: Tensor,
    pos_x: Tensor,
    pos_y: Tensor,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    k: int = 3,
    num_workers: int = 1,
) -> Tensor:
    """Features at ``pos_y``: the mean of the ``k`` nearest, weighted by 1 / distance squared."""
    sources = closest(pos_x, pos_y, k, batch_x, batch_y)[1].view(len(pos_y), -1)
    with torch.no_grad():
        distances = (pos_x[sources] - pos_y[:, None]).square().sum(-1, keepdim=True)
        weights = (sources >= 0)[..., None] / distances.clamp(min=1e-16)
    return (x[sources] * weights).sum(1) / weights.sum(1)
