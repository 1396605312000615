"""Searches for neighbours with static shapes. A neighbour that is missing is -1."""

from poptorch_geometric.ops.knn import knn
from poptorch_geometric.ops.knn_graph import knn_graph
from poptorch_geometric.ops.knn_interpolate import knn_interpolate
from poptorch_geometric.ops.radius import radius, radius_graph

__all__ = ["knn", "knn_graph", "knn_interpolate", "radius", "radius_graph"]
