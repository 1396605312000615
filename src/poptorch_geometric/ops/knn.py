from torch import Tensor

from poptorch_geometric.ops._search import closest


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """For each point of ``y``, its ``k`` nearest in ``x``: ``[2, len(y) * k]``."""
    return closest(x, y, k, batch_x, batch_y, cosine=cosine)
