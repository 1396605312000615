"""Op: a node of the graph. Most hold a function of PyTorch tensors that says what they mean."""

from __future__ import annotations

import contextlib
import copy
import enum
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch

from popart._enums import DataType, TileSet
from popart._errors import popart_exception
from popart._internal.ir.tensor import Place, Tensor
from popart._internal.types import conformed, spec_of
from popart._tensor_info import TensorInfo
from tremula._torch.tracing import Tracer
from tremula.errors import TremulaError, describe_source
from tremula.graph import Key

if TYPE_CHECKING:
    from popart._internal.ir.graph import Graph

Function = Callable[..., Any]


class ExecutionContext(enum.Enum):
    """When an operator of the main graph runs. The values are in the order of time."""

    WeightsFromHostFragment = 0
    Normal = 1
    WeightsToHostFragment = 2


@dataclass(frozen=True)
class Settings:
    name: str = ""
    vgraphId: int | None = 0
    tileSet: TileSet = TileSet.Compute
    executionContext: ExecutionContext = ExecutionContext.Normal
    source: str | None = None
    """The user's line."""


@dataclass(frozen=True)
class Meaning:
    function: Function
    """Of the inputs. It gives the outputs, and then the new value of any ``also_written``."""
    in_place: bool = False
    """The first output is the first input, which takes the result."""
    also_written: int | None = None
    restore: Function | None = None
    """Makes the output a view: ``restore(new output, *old inputs)`` gives the new inputs."""
    folds: bool = True
    """False if the result depends on the replica, and so is never a constant."""
    moves: bool = False
    """The results are elements of the inputs, and so are in their type's range."""
    effect: Function | None = None
    """What the host does with the inputs' values."""
    gradient: Meaning | None = None
    """For an effect on the gradient, which no derivative could express."""
    requirement: tuple[Function, str] | None = None
    """What must hold of a scale's inputs at run time, and the error otherwise."""


class Op:
    type: ClassVar[str]

    def __init__(self, graph: Graph, settings: Settings, meaning: Meaning | None = None) -> None:
        self.settings, self.meaning = settings, meaning or Meaning(lambda *inputs: inputs)
        self.results: list[TensorInfo] = []
        self._join(graph)

    def _join(self, graph: Graph) -> None:
        self.graph, self.id = graph, next(graph.ir.numbers)
        self.inputs: dict[int, Tensor] = {}
        self.outputs: dict[int, Tensor] = {}

    def add(self, inputs: Sequence[Tensor], ids: Sequence[str], first: int = 0) -> Self:
        """Enter the graph, reading ``inputs`` and making tensors named ``ids``."""
        self.graph.ops[self.id] = self
        for index, tensor in enumerate(inputs, first):
            self.connect(index, tensor)
        for index, id in enumerate(ids):
            self.createAndConnectOutTensor(index, id)
        return self

    def connect(self, index: int, tensor: Tensor) -> None:
        if index in self.inputs:
            self.inputs[index].consumers.remove(self)
        self.inputs[index] = tensor
        tensor.consumers.append(self)

    def infer(self, inputs: Sequence[Tensor], types: Sequence[DataType]) -> Self:
        """Find the results' shapes, by running the function on tensors without data."""
        tracer = Tracer()
        try:
            with tracer.active(gradients=False), _quietly():
                found = _as_list(self.meaning.function(*stand_ins(tracer, inputs)))
        except (RuntimeError, ValueError, IndexError, AssertionError, TremulaError) as error:
            raise popart_exception(
                f"{self.opType()} cannot take {', '.join(map(repr, inputs))}: {error}"
                + describe_source(self.settings.source)
            ) from None
        self.results = [TensorInfo(kind, x.shape) for kind, x in zip(types, found, strict=False)]
        for info in self.results:  # What is computed from a shard, element by element, is a shard.
            whole = (t.info.metaShape() for t in inputs if t.info.shape() == info.shape())
            info.set(info.dataType(), metaShape=next(filter(None, whole), []))
        return self

    def compute(self, values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        found = _as_list(self.meaning.function(*values))
        if self.meaning.moves:
            return found
        own = [conformed(x, info.dataType()) for x, info in zip(found, self.results, strict=False)]
        return own + found[len(own) :]

    def written(self) -> Collection[int]:
        """The inputs that it changes."""
        also = self.meaning.also_written
        return [0] * self.meaning.in_place + ([] if also is None else [also])

    def aliased(self) -> Collection[int]:
        """The inputs whose memory its output shares."""
        return list(self.inputs) if self.meaning.restore else [0] * self.meaning.in_place

    def place_of(self, output: Tensor) -> Place:
        return self.settings.vgraphId, self.settings.tileSet

    def place_for(self, operand: Tensor) -> Place:
        return self.settings.vgraphId, self.settings.tileSet

    def refusal(self, message: str) -> popart_exception:
        return popart_exception(message + describe_source(self.settings.source))

    def opType(self) -> str:
        return self.type

    def debugName(self) -> str:
        return f"{self.opType()} {self.id}"

    __repr__ = debugName

    def getGraph(self) -> Graph:
        return self.graph

    def getSettings(self) -> Settings:
        return self.settings

    def hasVirtualGraphId(self) -> bool:
        return self.settings.vgraphId is not None

    def getVirtualGraphId(self) -> int | None:
        return self.settings.vgraphId

    def getCalledGraphs(self) -> list[Graph]:
        return []

    def modifiesIndex(self, index: int) -> bool:
        return index in self.written()

    def inTensor(self, index: int) -> Tensor:
        if index not in self.inputs:
            raise IndexError(f"{self} has no input {index}.")
        return self.inputs[index]

    def outTensor(self, index: int) -> Tensor:
        if index not in self.outputs:
            raise IndexError(f"{self} has no output {index}.")
        return self.outputs[index]

    def inId(self, index: int) -> str:
        return self.inputs[index].id

    def outId(self, index: int) -> str:
        return self.outputs[index].id

    def hasInput(self, index: int) -> bool:
        return index in self.inputs

    def hasInputTensor(self, tensor: Tensor) -> bool:
        return tensor in self.inputs.values()

    def inIndex(self, tensor: Tensor) -> int:
        return min(index for index, own in self.inputs.items() if own is tensor)

    def getInputIndexMap(self) -> dict[int, Tensor]:
        return dict(sorted(self.inputs.items()))

    def getOutputIndexMap(self) -> dict[int, Tensor]:
        return dict(sorted(self.outputs.items()))

    def getInputTensors(self) -> list[Tensor]:
        return list(self.getInputIndexMap().values())

    def getOutputTensors(self) -> list[Tensor]:
        return list(self.getOutputIndexMap().values())

    def connectInTensor(self, index: int, id: str, source_ipu: int | None = None) -> None:
        self.connect(index, self.graph.getTensor(id))

    def createAndConnectOutTensor(self, index: int, id: str) -> None:
        info = copy.copy(self.result(index))
        tensor = self.outputs[index] = self.graph.add_tensor(id, info)
        tensor.producer = self

    def result(self, index: int) -> TensorInfo:
        return self.results[index]

    def setup(self) -> None:
        """An output has its shape from the moment it is connected."""

    def disconnectAllInputs(self) -> None:
        while self.inputs:
            self.inputs.popitem()[1].consumers.remove(self)

    def disconnectAllOutputs(self) -> None:
        while self.outputs:
            self.outputs.popitem()[1].producer = None

    def cloneIntoGraph(self, graph: Graph) -> Self:
        clone = copy.copy(self)
        clone._join(graph)
        return clone.add((), ())

    def placed(self, **changes: Any) -> Self:
        self.settings = replace(self.settings, **changes)
        return self


def stand_ins(tracer: Tracer, tensors: Sequence[Tensor]) -> list[torch.Tensor]:
    """Constants as they are, and an input ``Key("input", i)`` for each other tensor."""
    return [
        t.constant if t.kind == "Const" else tracer.input(Key("input", i), spec_of(t.info))
        for i, t in enumerate(tensors)
    ]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs a traceback of its own before it raises for bad shapes."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(previous)


def _as_list(results: Any) -> list[torch.Tensor]:
    return [results] if isinstance(results, torch.Tensor) else list(results)
