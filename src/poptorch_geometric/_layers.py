"""Forward methods with static shapes, for the layers of PyG that select rows by their values."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.utils import degree

from poptorch_geometric.ops import knn


class GraphNumbers(NamedTuple):
    """Stands for the offsets of a batch's graphs, of which there is no telling how many."""

    batch: Tensor


def knn_by_offsets(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | GraphNumbers | None = None,
    ptr_y: Tensor | GraphNumbers | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    """pyg-lib's search, which ``DynamicEdgeConv``, ``GravNetConv`` and ``XConv`` call directly."""

    def batch(points: Tensor, offsets: Tensor | GraphNumbers | None) -> Tensor | None:
        if isinstance(offsets, Tensor):
            return (torch.arange(len(points), device=points.device)[:, None] >= offsets[1:]).sum(1)
        return None if offsets is None else offsets.batch

    return knn(x, y, k, batch(x, ptr_x), batch(y, ptr_y), cosine)


def hetero_linear(layer: Any, x: Tensor, type_vec: Tensor) -> Tensor:
    """Every type's product, of which each row takes its own."""
    products = torch.einsum("ni,tio->nto", x, layer.weight)
    result = products.take_along_dim(type_vec.view(-1, 1, 1).long(), 1).squeeze(1)
    return result if layer.bias is None else result + layer.bias[type_vec]


def mf_conv(layer: Any, x: Any, edge_index: Tensor, size: Any = None) -> Tensor:
    """Every degree's layer, of which each node takes its own."""
    pair = (x, x) if isinstance(x, Tensor) else x
    gathered = layer.propagate(edge_index, x=pair, size=size)
    targets = edge_index[int(layer.flow == "source_to_target")]
    degrees = degree(targets, gathered.size(layer.node_dim), torch.long).clamp(max=layer.max_degree)
    results = torch.stack([linear(gathered) for linear in layer.lins_l])
    if pair[1] is not None:
        results = results + torch.stack([linear(pair[1]) for linear in layer.lins_r])
    return results.take_along_dim(degrees.view(*[1] * (results.dim() - 2), -1, 1), 0).squeeze(0)


def cluster_gcn_conv(layer: Any, x: Tensor, edge_index: Tensor) -> Tensor:
    """The graph's own loops get no weight where the layer adds one to every node."""
    count = x.size(layer.node_dim)
    counted = torch.ones_like(edge_index[0], dtype=x.dtype)
    if layer.add_self_loops:
        counted = torch.cat([counted * (edge_index[0] != edge_index[1]), counted.new_ones(count)])
        loops = torch.arange(count, device=x.device).expand(2, -1)
        edge_index = torch.cat([edge_index, loops], 1)
    sources, targets = edge_index
    shares = 1 / counted.new_zeros(count).index_add(0, targets, counted).clamp(min=1)
    weights = counted * shares[targets] * (1 + layer.diag_lambda * (sources == targets))
    gathered = layer.propagate(edge_index, x=x, edge_weight=weights, size=None)
    return layer.lin_out(gathered) + layer.lin_root(x)


def keeping_buffers(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A ``forward`` that assigns new tensors to buffers copies into them instead."""

    @functools.wraps(forward)
    def wrapped(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        buffers = dict(layer.named_buffers(recurse=False))
        result = forward(layer, *args, **kwargs)
        for name, old in buffers.items():
            if (new := getattr(layer, name)) is not old:
                setattr(layer, name, old.copy_(new.detach()))
        return result

    return wrapped
