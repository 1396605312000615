"""The classes that PyG makes for batches."""

from torch_geometric.data import Batch, Data, HeteroData

DataBatch = type(Batch(_base_cls=Data))
HeteroDataBatch = type(Batch(_base_cls=HeteroData))


def _stored_first(name: str) -> property:
    """Joined micro-batches store the counts of one, which PyG reads only in a homogeneous batch."""
    counted = getattr(HeteroData, name).fget
    return property(lambda batch: batch._global_store.get(name) or counted(batch))


for _name in ("num_nodes", "num_edges"):
    setattr(HeteroDataBatch, _name, _stored_first(_name))
