"""The classes of operators. Those that only compute differ in nothing but their names."""

from __future__ import annotations

import functools
import types
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from popart._enums import TileSet
from popart._internal.ir.base import Op, Settings
from popart._internal.ir.tensor import Place, Region, RemoteBuffer, Tensor
from popart._tensor_info import TensorInfo

if TYPE_CHECKING:
    from popart._internal.ir.graph import Graph


class SubgraphOp(Op):
    """Copies its inputs into a graph, and copies back those that are ``modified``."""

    skipped = 0
    """How many of the graph's outputs come before the operator's own."""

    def __init__(self, graph: Graph, settings: Settings, callee: Graph) -> None:
        super().__init__(graph, settings)
        self.callee = callee
        self.modified: frozenset[int] = frozenset()

    def written(self) -> Collection[int]:
        return [index for index in self.modified if self.callee.inputs[index].is_written()]

    def result(self, index: int) -> TensorInfo:
        return self.callee.outputs[index + self.skipped].info

    def place_of(self, output: Tensor) -> Place:
        index = next(index for index, own in self.outputs.items() if own is output)
        return self.callee.outputs[index + self.skipped].place()

    def place_for(self, operand: Tensor) -> Place:
        return self.callee.inputs[self.inIndex(operand)].likely_place()

    def getCalledGraph(self) -> Graph:
        return self.callee

    def getCalledGraphs(self) -> list[Graph]:
        return [self.callee]

    def addModified(self, index: int, regions: Iterable[Region]) -> None:
        if not all(region.empty for region in regions):
            self.modified |= {index}

    def modifiesIndex(self, index: int) -> bool:
        return index in self.modified

    def subgraphInToOpInIndex(self, index: int) -> int:
        return index

    opInToSubgraphInIndex = subgraphInToOpInIndex

    def subgraphOutToOpOutIndex(self, index: int) -> int:
        return index - self.skipped

    def opOutToSubgraphOutIndex(self, index: int) -> int:
        return index + self.skipped


class CallOp(SubgraphOp):
    type = "Call"


class LoopOp(SubgraphOp):
    """As in ONNX, its graph's first two inputs and first output are a count and a condition."""

    type, skipped, FIRST = "Loop", 1, 2
    trips = 0

    def written(self) -> Collection[int]:
        carried = {index for index in self.modified if index < self.getNumExplicitInputs()}
        return carried.union(super().written())

    def getTripCountValue(self) -> int:
        return self.trips

    def setTripCountValue(self, trips: int) -> None:
        self.trips = trips

    def getNumExplicitInputs(self) -> int:
        """Those that each trip gets from the one before."""
        return self.FIRST + len(self.outputs)

    def addLoopInput(self, index: int, id: str, inner_id: str, overwrite: bool) -> None:
        outer = self.graph.getTensor(id)
        inner = self.callee.add_tensor(inner_id, outer.info)
        self.callee.inputs[index : index + overwrite] = [inner]
        if not overwrite:
            self.inputs = {at + (at >= index): x for at, x in self.inputs.items()}
            self.modified = frozenset(at + (at >= index) for at in self.modified)
        self.connect(index, outer)

    def addLoopOutput(self, index: int, id: str, inner_id: str, overwrite: bool) -> None:
        at = index + self.skipped
        self.callee.outputs[at : at + overwrite] = [self.callee.getTensor(inner_id)]
        if not overwrite:
            self.outputs = {at + (at >= index): x for at, x in self.outputs.items()}
        if index not in self.outputs or self.outId(index) != id:
            self.createAndConnectOutTensor(index, id)


class IfOp(Op):
    """Its inputs are the condition, then those of one branch, and then those of the other."""

    type = "If"

    def __init__(self, graph: Graph, settings: Settings, branches: tuple[Graph, Graph]) -> None:
        super().__init__(graph, settings)
        self.branches = branches
        middle = 1 + len(branches[0].inputs)
        self.spans = range(1, middle), range(middle, middle + len(branches[1].inputs))

    def result(self, index: int) -> TensorInfo:
        return self.branches[0].outputs[index].info

    def getCalledGraphs(self) -> list[Graph]:
        return list(self.branches)


class TransferOp(Op):
    """Reads or writes a stream's next item, or the entry of a buffer that its last input names."""

    stores = False
    table: Tensor | RemoteBuffer


class IpuCopyOp(Op):
    type, source = "IpuCopy", 0

    def place_for(self, operand: Tensor) -> Place:
        return self.source, TileSet.Compute

    def getSourceIpu(self, id: str | None = None) -> int:
        return self.source

    def getDestIpu(self) -> int | None:
        return self.settings.vgraphId


class AllReduceOp(Op):
    type = "AllReduce"
    ipus: list[int]

    def place_of(self, output: Tensor) -> Place:
        return self.ipus[self.getOutputTensors().index(output)], TileSet.Compute


class GradOp(Op):
    forward = ""

    def opType(self) -> str:
        return f"{self.forward}Grad"


class _Planned(Op):
    """It records hints for Poplar's planner."""

    memory_proportion: float | None = None

    def getAvailableMemoryProportion(self) -> float | None:
        return self.memory_proportion

    def setAvailableMemoryProportion(self, proportion: float | None) -> None:
        self.memory_proportion = checked_proportion(proportion)


class MatMulOp(_Planned):
    type, _fully_connected = "MatMul", False

    def useFullyConnectedPass(self) -> bool:
        return self._fully_connected

    def setUseFullyConnectedPass(self, use: bool) -> None:
        self._fully_connected = use


@dataclass
class MultiConvOptions:
    availableMemoryProportions: list[float] = field(default_factory=list)
    partialsTypes: list[str] = field(default_factory=list)
    enableConvDithering: list[int] = field(default_factory=list)


class _Convolution(Op):
    _options = MultiConvOptions()

    def getConvOptions(self) -> MultiConvOptions:
        return replace(self._options)

    def setConvOptions(self, options: MultiConvOptions) -> None:
        for proportion in options.availableMemoryProportions:
            checked_proportion(proportion)
        self._options = replace(options)


def checked_proportion(proportion: float | None) -> float | None:
    if proportion is not None and not 0 <= proportion <= 1:
        raise ValueError(f"An available memory proportion is from 0 to 1, not {proportion}.")
    return proportion


_PLAIN = """
    Abs Accumulate AccumulatorScale AdamUpdater AdamVarUpdate Add AddLhsInplace And ArgMax
    ArgMin AveragePool BatchNorm Cast CastThenPow2Scale Ceil Clip Concat ConcatInplace CopyVarUpdate
    Cos CumSum Custom Detach DetachInplace Div Dropout DynamicSlice DynamicUpdate
    DynamicUpdateInplace Equal Exp ExpInplace Floor Fmod Gelu GeluErf GeluErfInplace GeluInplace
    Greater GroupNorm Histogram Identity IncrementMod IncrementModInplace Init IoTileCopy IsInf
    IsNaN LambSquare Log Max MaxPool ModifyRandomSeed Mul Negate Nll NlllWithSoftmaxGradDirect Not
    Onehot Or Pow Pow2ScaleThenCast PrintTensor RandomNormal RandomUniform ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMedian ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu ReluInplace RemoteCodeLoad ReplicatedAllGather ReplicatedAllReduce
    ReplicatedAllReduceInplace ReplicatedReduceScatter Reshape ReshapeInplace Resize RoiAlign
    ScaledAdd ScaledAddLhsInplace ShapedDropout Sign Sin Slice SliceInplace Softmax SparseAccumulate
    Split Sqrt Subsample Subtract Swish SwishInplace Tanh Transpose TransposeInplace Where
"""
_TRANSFERS = ("HostLoad", "HostStore", "RemoteLoad", "RemoteLoadInplace", "RemoteStore")
_BASES: dict[str, type[Op]] = {
    **dict.fromkeys(_PLAIN.split(), Op),
    **dict.fromkeys(("Gather", "Scatter", "ScatterReduce", "TiedGather", "TopK"), _Planned),
    **dict.fromkeys(("Conv", "ConvTranspose"), _Convolution),
    **dict.fromkeys(_TRANSFERS, TransferOp),
    "AllReduce": AllReduceOp,
}
_TYPES = {
    "BatchNorm": "BatchNormalization",
    "GroupNorm": "GroupNormalization",
    "Negate": "Neg",
    "Onehot": "OneHot",
    "SparseAccumulate": "PopartSparseAccumulate",
    "Subtract": "Sub",
    "TiedGather": "PopartTiedGather",
}


@functools.cache
def named(name: str) -> Any:
    """The class ``{name}Op``."""
    members = {"type": _TYPES.get(name, name), "stores": name.endswith("Store")}
    return globals().get(f"{name}Op") or type(f"{name}Op", (_BASES[name],), members)


def __getattr__(name: str) -> Any:
    if name.removesuffix("Op") not in _BASES:
        raise AttributeError(f"There is no operator class {name!r} here.")
    return named(name.removesuffix("Op"))


def _family(*starts: str) -> types.SimpleNamespace:
    return types.SimpleNamespace(**{f"{n}Op": named(n) for n in _BASES if n.startswith(starts)})


exchange = _family("Host", "Remote")
collectives = _family("AllReduce", "Replicated")
dynamic = _family("Dynamic")
