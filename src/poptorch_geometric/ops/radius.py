from torch import Tensor

from poptorch_geometric.ops._search import closest, directed


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """For each point of ``y``, the nearest of those of ``x`` that lie within ``r``."""
    return closest(x, y, max_num_neighbors, batch_x, batch_y, within=r)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """The edges between points that lie within ``r`` of each other."""
    return directed(closest(x, x, max_num_neighbors, batch, batch, within=r, itself=loop), flow)
