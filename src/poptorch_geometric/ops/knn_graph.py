from torch import Tensor

from poptorch_geometric.ops._search import closest, directed


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """The edges between each point and its ``k`` nearest."""
    return directed(closest(x, x, k, batch, batch, cosine=cosine, itself=loop), flow)
