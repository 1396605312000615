"""Graph networks from PyTorch Geometric, on a new random graph in every call."""

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.models import Classifier
from benchmarks.workload import Batch, Workload

_WIDTH, _DEGREE, _GAUSSIANS = 64, 10, 50


def _nodes(shape: tuple[int, ...], vocabulary: int) -> Batch:
    """Each row has a node's features, and then the numbers of its neighbours."""
    features, neighbours = torch.randn(shape[0], _WIDTH), torch.randint(2**20, (shape[0], _DEGREE))
    return torch.cat([features, neighbours.float()], 1), torch.randint(10, shape[:1])


class _Network(nn.Module):
    def __init__(self, kind: str, layers: int) -> None:
        from torch_geometric.nn import GATConv, GCNConv
        from torch_geometric.nn.models.schnet import GaussianSmearing, InteractionBlock

        super().__init__()
        make = {
            "GCN": lambda: GCNConv(_WIDTH, _WIDTH, add_self_loops=False),
            "GAT": lambda: GATConv(_WIDTH, _WIDTH // 8, heads=8, add_self_loops=False),
            "SchNet": lambda: InteractionBlock(_WIDTH, _GAUSSIANS, _WIDTH, cutoff=10.0),
        }[kind]
        self.layers = nn.ModuleList(make() for _ in range(layers))
        self.smearing = GaussianSmearing(0, 10, _GAUSSIANS) if kind == "SchNet" else None
        self.head = nn.Linear(_WIDTH, 10)

    def forward(self, rows: Tensor) -> Tensor:
        x, count = rows[:, :_WIDTH].contiguous(), len(rows)
        targets = torch.arange(count, device=x.device).repeat_interleave(_DEGREE)
        edges = torch.stack([rows[:, _WIDTH:].long().flatten() % count, targets])
        if self.smearing is None:
            for layer in self.layers:
                x = nn.functional.elu(layer(x, edges))
        else:
            positions = x[:, :3]
            lengths = (positions[edges[0]] - positions[edges[1]]).norm(dim=1)
            features = self.smearing(lengths)
            for layer in self.layers:
                x = x + layer(x, edges, lengths, features)
        return self.head(x)


def _classifier(kind: str, layers: int) -> Classifier:
    return Classifier(_Network(kind, layers))


GRAPHS = {
    kind.lower(): Workload(
        f"{kind}, 3 x {_WIDTH}, 10,000 nodes, 100,000 edges",
        partial(_classifier, kind),
        (_WIDTH + _DEGREE,),
        micro_batch=10_000,
        sides=("Tremula", "eager", "torch.compile", "Tremula, PyTorch API"),
        sizes={"layers": 3},
        draw=_nodes,
        optimizer="adamw",
        rate=1e-3,
        kinks=kind == "GAT",
    )
    for kind in ("GCN", "GAT", "SchNet")
}
