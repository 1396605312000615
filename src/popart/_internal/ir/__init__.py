"""PopXL's graph, under the names by which popxl_addons and Graphcore's applications reach it."""

import enum
import types
from typing import NamedTuple

from popart._enums import CollectiveOperator, DataType, PatternsLevel, TileSet
from popart._internal.ir import op
from popart._internal.ir.base import ExecutionContext, Op, Settings
from popart._internal.ir.graph import Graph, GraphId, Ir, TopoCons
from popart._internal.ir.tensor import Region, Tensor
from popart._patterns import Patterns
from popart._tensor_info import TensorInfo
from popart._variables import ReplicaGrouping

__all__ = [
    "BwdGraphInfo",
    "CollectiveOperator",
    "DataType",
    "ExecutionContext",
    "ExpectedConnection",
    "ExpectedConnectionType",
    "Graph",
    "GraphId",
    "Ir",
    "Op",
    "ReplicaGrouping",
    "Settings",
    "Tensor",
    "TensorInfo",
    "TensorType",
    "TileSet",
    "TopoCons",
    "op",
    "patterns",
    "view",
]

patterns = types.SimpleNamespace(Patterns=Patterns, PatternsLevel=PatternsLevel)
view = types.SimpleNamespace(Region=Region)
TensorType = enum.StrEnum(  # type: ignore[misc]
    "TensorType", {name: name for name in ("ActGrad", "Const", "Stream", "Variable")}
)


class ExpectedConnectionType(enum.Enum):
    """Whether a gradient graph means a tensor of the forward graph, or its gradient."""

    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


class ExpectedConnection(NamedTuple):
    fwdId: str
    type: ExpectedConnectionType


class BwdGraphInfo(NamedTuple):
    bwdGraphId: GraphId
    expectedInputs: list[ExpectedConnection]
    expectedOutputs: list[ExpectedConnection]
