"""PyTorch Geometric's graphs in batches of a fixed size, and its layers with static shapes."""

import poptorch
from poptorch_geometric import override
from poptorch_geometric.collate import make_exclude_keys
from poptorch_geometric.dataloader import FixedSizeDataLoader, FixedSizeStrategy, OverSizeStrategy
from poptorch_geometric.fixed_size_options import FixedSizeOptions
from poptorch_geometric.types import PyGArgsParser, registerCustomArgParsers
from poptorch_geometric.utils import TrainingStepper, set_aggregation_dim_size

__version__ = poptorch.__version__
__all__ = [
    "FixedSizeDataLoader",
    "FixedSizeOptions",
    "FixedSizeStrategy",
    "OverSizeStrategy",
    "PyGArgsParser",
    "TrainingStepper",
    "__version__",
    "make_exclude_keys",
    "set_aggregation_dim_size",
]

registerCustomArgParsers()
override.register()
