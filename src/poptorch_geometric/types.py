"""Lets graphs and their batches be a model's arguments."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import BaseData

from poptorch import ICustomArgParser, registerCustomArgParser
from poptorch_geometric.common import DataBatch, HeteroDataBatch


def _tensor_names(graph: Any) -> Iterator[tuple[Any, str]]:
    if not isinstance(graph, Data | HeteroData):
        raise ValueError(f"Unsupported data type: {type(graph)}")
    for store in graph.stores:
        names = sorted(store) if isinstance(graph, Data) else store
        yield from ((store, name) for name in names if isinstance(store[name], Tensor))


class PyGArgsParser(ICustomArgParser):
    def yieldTensors(self, struct: Any) -> Iterator[Tensor]:
        for store, name in _tensor_names(struct):
            yield store[name]

    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Tensor]) -> Any:
        """A batch keeps its counts, which are one micro-batch's even if several are joined.

        A homogeneous graph keeps nothing else that is not a tensor: it could differ by call.
        """
        graph = copy.copy(original_structure)
        for store, name in list(_tensor_names(graph)):
            store[name] = next(tensor_iterator)
        if isinstance(graph, Data):
            for name in [name for name, x in graph.stores[0].items() if not isinstance(x, Tensor)]:
                del graph[name]
        if isinstance(graph, DataBatch | HeteroDataBatch):
            graph["num_nodes"] = original_structure.num_nodes
            graph["num_edges"] = original_structure.num_edges
        return graph


def registerCustomArgParsers() -> None:
    registerCustomArgParser(BaseData, PyGArgsParser())
