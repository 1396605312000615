"""Lets ``torch.load`` read the settings and the graphs that programs keep in their files.

The SDK's PyTorch unpickled anything; today's takes only the classes that it is told about.
These classes only hold values, so a checkpoint still cannot name a function to run.
"""

from collections import defaultdict
from types import ModuleType

_STORES = ("Base", "Global", "Node", "Edge")


def allow_arguments(torch: ModuleType) -> None:
    """NumPy's numbers are how a scheduled learning rate often reaches an optimiser's state."""
    import argparse

    import numpy

    numbers = [type(numpy.dtype(code)) for code in "?bBhHiIlLqQefd"]
    scalar = numpy.float64().__reduce__()[0]
    spellings = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    torch.serialization.add_safe_globals([argparse.Namespace, numpy.dtype, *numbers, *spellings])


def allow_configurations(module: ModuleType) -> None:
    """Allow the Hugging Face configurations that ``module`` defines, such as ``BertConfig``."""
    import torch
    from transformers.configuration_utils import PretrainedConfig

    classes = [each for each in vars(module).values() if isinstance(each, type)]
    torch.serialization.add_safe_globals(
        [each for each in classes if issubclass(each, PretrainedConfig)]
    )


def allow_yacs(config: ModuleType) -> None:
    _allow_with_dictionaries(config.CfgNode)


def allow_graphs(data: ModuleType) -> None:
    """A PyTorch Geometric data set saves its processed graphs, and loads them again at once."""
    graphs = [data.Data, data.HeteroData, data.TemporalData]
    stores = [getattr(data.storage, f"{kind}Storage") for kind in _STORES]
    keys = [data.TensorAttr, data.EdgeAttr, data.data.DataTensorAttr, data.data.DataEdgeAttr]
    _allow_with_dictionaries(*graphs, *stores, *keys, data.storage.AttrType, defaultdict, dict)


def allow_clusters(cluster: ModuleType) -> None:
    """``ClusterData`` keeps its partition for the next run."""
    if hasattr(cluster, "Partition"):
        _allow_with_dictionaries(cluster.Partition)


def _allow_with_dictionaries(*classes: type) -> None:
    import torch

    from tremula._torch.unpickling import fill_allowed_dictionaries

    torch.serialization.add_safe_globals(list(classes))
    fill_allowed_dictionaries()
