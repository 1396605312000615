"""A graph's tensors, and the remote buffers that hold some of them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from popart._enums import TileSet
from popart._internal.types import from_host
from popart._tensor_info import TensorInfo

if TYPE_CHECKING:
    from popart._internal.ir.base import Op
    from popart._internal.ir.graph import Graph, Ir

Kind = Literal["ActGrad", "Const", "Stream", "Variable"]
Place = tuple[int | None, TileSet | None]
"""An IPU and a set of its tiles, where they are settled."""


@dataclass(eq=False)
class RemoteBuffer:
    id: int
    info: TensorInfo
    """Of one entry, on one replica."""
    entries: int
    shard_over: int | None = None
    variables: dict[int, Tensor] = field(default_factory=dict)


@dataclass(eq=False)
class Storage:
    """How a variable's value on the host is divided among the replicas."""

    assignment: list[int]
    """Each replica's group. Empty if all share one value, however many they turn out to be."""
    all_replicas: bool = False
    """Whether the host wants each replica's value back, or each group's."""
    source: str | None = None
    buffer: RemoteBuffer | None = None
    shards: list[int] = field(default_factory=list)
    """If it is sharded, each replica's shard."""
    retrieved: np.ndarray | None = None
    """With ``all_replicas``, their values."""


class Consumers(list["Op"]):
    def getOps(self) -> list[Op]:
        return list(dict.fromkeys(self))


class Tensor:
    data: np.ndarray
    """Of a constant or a variable."""
    storage: Storage
    """Of a variable."""

    def __init__(self, graph: Graph, id: str, info: TensorInfo, kind: Kind = "ActGrad") -> None:
        self.graph, self.id, self.info, self.kind = graph, id, info, kind
        self.producer: Op | None = None
        self.consumers = Consumers()
        self.front: Any = None
        """The ``popxl.Tensor`` that stands for it."""

    @property
    def name(self) -> str:
        return self.id.removeprefix(f"{self.graph.id}/") if self.graph.id else self.id

    @functools.cached_property
    def constant(self) -> torch.Tensor:
        return from_host(self.data, self.info.dataType())

    def place(self) -> Place:
        """Where its producer leaves it."""
        return self.producer.place_of(self) if self.producer else (None, None)

    def likely_place(self) -> Place:
        """A tensor without a producer lies where it is first read."""
        places = [self.place(), *(op.place_for(self) for op in self.consumers)]
        return next((place for place in places if place[0] is not None), places[0])

    def is_written(self) -> bool:
        """Whether an operator changes it, or an alias of it."""
        return any(
            index in op.written() or (index in op.aliased() and op.outputs[0].is_written())
            for op in self.consumers.getOps()
            for index, tensor in op.inputs.items()
            if tensor is self
        )

    def getGraph(self) -> Graph:
        return self.graph

    def getIr(self) -> Ir:
        return self.graph.ir

    def tensorType(self) -> Kind:
        return self.kind

    def hasTensorData(self) -> bool:
        return self.kind in ("Const", "Variable")

    def hasProducer(self) -> bool:
        return self.producer is not None

    def getProducer(self) -> Op | None:
        return self.producer

    def isAliased(self) -> bool:
        return any(op.inputs[index] is self for op in self.consumers for index in op.aliased())

    def modifiedRegionsByOps(self, ops: object) -> list[Region]:
        return [Region(empty=not self.is_written())]

    def __repr__(self) -> str:
        return f"{self.id} ({self.info.data_type_lcase()}{self.info.shape()})"


@dataclass(frozen=True)
class Region:
    """All of a tensor, or none. Copying back more than has changed is harmless."""

    empty: bool

    @classmethod
    def getFull(cls, shape: object) -> Region:
        return cls(empty=False)

    @classmethod
    def getEmpty(cls, rank: int) -> Region:
        return cls(empty=True)

    def isEmpty(self) -> bool:
        return self.empty
