"""Ir and Graph: operators and tensors that can still be edited."""

from __future__ import annotations

import collections
import copy
import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from popart._data_flow import DataFlow
from popart._errors import popart_exception
from popart._internal.ir.base import Op
from popart._internal.ir.op import TransferOp
from popart._internal.ir.tensor import Kind, RemoteBuffer, Tensor
from popart._logging import log
from popart._options import SessionOptions
from popart._tensor_info import TensorInfo


class GraphId(str):
    def str(self) -> Any:
        return self[:]


class TopoCons:
    """Which operators must run before which, besides those that feed them."""

    def __init__(self) -> None:
        self.before: dict[Op, list[Op]] = collections.defaultdict(list)

    def insert(self, before: Op, after: Op, tied: bool = False) -> None:
        self.before[after].append(before)

    def transferToSubgraph(
        self, replacement: Op, moved: Mapping[Op, Sequence[Op]], remove: bool = True
    ) -> None:
        """Operators have been cloned into the graph that ``replacement`` calls."""
        for after, befores in list(self.before.items()):
            for before in list(befores):
                if before in moved and after in moved:
                    for first, second in itertools.product(moved[before], moved[after]):
                        second.graph.topoCons().insert(first, second)
                elif before in moved:
                    self.insert(replacement, after)
                elif after in moved:
                    self.insert(before, replacement)


class Graph:
    def __init__(self, ir: Ir, id: str) -> None:
        self.ir, self.id = ir, GraphId(id)
        self.ops: dict[int, Op] = {}
        self.tensors: dict[str, Tensor] = {}
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.differentiable = True
        """Whether ``autodiff`` may go into it from a graph that calls it."""
        self.front: Any = None
        """The ``popxl.Graph`` that stands for it."""
        self._constraints = TopoCons()

    def new_id(self, name: str) -> str:
        id = f"{self.id}/{name}" if self.id else name
        return f"{id}__t{next(self.ir.suffixes)}" if id in self.tensors else id

    def add_tensor(self, id: str, info: TensorInfo, kind: Kind = "ActGrad") -> Tensor:
        if id in self.tensors:
            id = f"{id}__t{next(self.ir.suffixes)}"
        self.tensors[id] = Tensor(self, id, copy.copy(info), kind)
        return self.tensors[id]

    def add_input(self, id: str, info: TensorInfo) -> Tensor:
        self.inputs.append(self.add_tensor(id, info))
        return self.inputs[-1]

    def add_constant(self, id: str, info: TensorInfo, data: np.ndarray) -> Tensor:
        tensor = self.add_tensor(id, info, "Const")
        tensor.data = data
        return tensor

    def predecessors(self, op: Op) -> list[Op]:
        producers = (tensor.producer for tensor in op.inputs.values())
        others = (*producers, *self._constraints.before.get(op, ()))
        return [other for other in dict.fromkeys(others) if other and other.id in self.ops]

    def getOpSchedule(self, optimal: bool = True) -> list[Op]:
        """In the order of creation, as far as the constraints allow."""
        waiting, followers = {}, collections.defaultdict(list)
        for op in self.ops.values():
            waiting[op] = len(earlier := self.predecessors(op))
            for other in earlier:
                followers[other].append(op)

        def rank(op: Op) -> tuple[int, int]:
            return op.settings.executionContext.value, op.id

        ready, order = sorted(rank(op) for op, count in waiting.items() if not count), []
        while ready:
            order.append(self.ops[heapq.heappop(ready)[1]])
            for op in followers[order[-1]]:
                waiting[op] -= 1
                if not waiting[op]:
                    heapq.heappush(ready, rank(op))
        for op in (op for op, count in waiting.items() if count):
            raise op.refusal(f"The operators of the graph {self.id!r} wait for one another.")
        return order

    def reachable(self) -> list[Graph]:
        """It, and the graphs that it calls, at any depth."""
        found = [self]
        for graph in found:
            found += [other for other in graph.getCalledGraphs() if other not in found]
        return found

    def topoCons(self) -> TopoCons:
        return self._constraints

    def getIr(self) -> Ir:
        return self.ir

    def getOps(self) -> list[Op]:
        return list(self.ops.values())

    def getOpIds(self) -> list[int]:
        return list(self.ops)

    def getOp(self, id: int) -> Op:
        return self.ops[id]

    def eraseOp(self, id: int) -> None:
        op = self.ops.pop(id)
        op.disconnectAllInputs()
        op.disconnectAllOutputs()

    def getCalledGraphs(self) -> list[Graph]:
        return list(dict.fromkeys(g for op in self.ops.values() for g in op.getCalledGraphs()))

    def __contains__(self, id: str) -> bool:
        return id in self.tensors

    def getTensor(self, id: str) -> Tensor:
        if id not in self.tensors:
            raise popart_exception(f"The graph {self.id!r} has no tensor {id!r}.")
        return self.tensors[id]

    def getTensors(self) -> list[Tensor]:
        return list(self.tensors.values())

    def getInputIds(self) -> list[str]:
        return [tensor.id for tensor in self.inputs]

    def getOutputIds(self) -> list[str]:
        return [tensor.id for tensor in self.outputs]

    def getInputId(self, index: int) -> str:
        return self.inputs[index].id

    def getOutputId(self, index: int) -> str:
        return self.outputs[index].id

    def getInputIndex(self, id: str) -> int:
        return self.getInputIds().index(id)

    def getOutputIndex(self, id: str) -> int:
        return self.getOutputIds().index(id)

    def getInputTensor(self, index: int) -> Tensor:
        return self.inputs[index]

    def getOutputTensor(self, index: int) -> Tensor:
        return self.outputs[index]

    def markAsOutput(self, id: str) -> None:
        self.outputs.append(self.getTensor(id))

    def removeOutput(self, output: int | str) -> None:
        """An index past the end removes the last: popxl_addons counts on that."""
        index = self.getOutputIndex(output) if isinstance(output, str) else output
        del self.outputs[min(index, len(self.outputs) - 1)]

    def setCanBeRecursivelyAutodiffed(self, allowed: bool) -> None:
        self.differentiable = allowed


class Ir:
    _ids = itertools.count()

    def __init__(self) -> None:
        self.id, self.numbers = next(Ir._ids), itertools.count(100)
        self.suffixes = itertools.count()
        self.options = SessionOptions()
        self.graphs = {"": Graph(self, "")}
        self.buffers: list[RemoteBuffer] = []
        self.host_transfers = 1
        self.prepared = False
        self.front: Any = None
        """The ``popxl.Ir`` that stands for it."""

    def new_graph(self, name: str) -> Graph:
        ids = (f"{name}_subgraph({number})" for number in itertools.count())
        id = next(id for id in ids if id not in self.graphs)
        self.graphs[id] = Graph(self, id)
        return self.graphs[id]

    def running_ops(self) -> Iterator[Op]:
        return (op for graph in self.getMainGraph().reachable() for op in graph.ops.values())

    def streams(self, stores: bool) -> list[Tensor]:
        """Those that the program reads, or those that it writes."""
        used = {
            op.table
            for op in self.running_ops()
            if isinstance(op, TransferOp) and op.stores == stores
        }
        return [tensor for tensor in self.getMainGraph().tensors.values() if tensor in used]

    def variables(self) -> list[Tensor]:
        return [t for t in self.getMainGraph().tensors.values() if t.kind == "Variable"]

    def getId(self) -> int:
        return self.id

    def getSessionOptions(self) -> SessionOptions:
        return self.options

    def getMainGraph(self) -> Graph:
        return self.graphs[""]

    def getGraph(self, id: str) -> Graph:
        return self.graphs[id]

    def getAllGraphs(self) -> list[Graph]:
        return list(self.graphs.values())

    def setDataFlow(self, flow: DataFlow) -> None:
        self.host_transfers = flow.batchesPerStep()

    def logIr(self) -> None:
        for graph in self.graphs.values():
            for op in graph.ops.values():
                log.debug(f"{graph.id}: {op.getOutputTensors()} = {op}{op.getInputTensors()}")

    def _hint(self, *_: object) -> None:
        """It tidies or speeds up PopART's graph. The engine's own transforms do that here."""

    setPatterns = applyPreAliasPatterns = applyInplacePattern = _hint
    updateVertices = removeIsolatedTensors = removeIsolatedGraphs = _hint
