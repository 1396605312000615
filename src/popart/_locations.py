"""Where tensors live: on or off chip, whole or sharded."""

from dataclasses import dataclass, field
from typing import Any

from popart._enums import ReplicatedTensorSharding, TensorStorage, TileSet
from popart._settings import Settings
from popart._variables import CommGroup

__all__ = ["TensorLocation", "TensorLocationSettings"]


@dataclass(init=False)
class TensorLocation(Settings):
    """Takes the fields in order. The two tile sets may be left out."""

    storage: TensorStorage = TensorStorage.OnChip
    loadTileSet: TileSet = TileSet.Compute
    storageTileSet: TileSet = TileSet.Compute
    replicatedTensorSharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
    shardingDomain: CommGroup = field(default_factory=CommGroup)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = list(self.__dataclass_fields__)
        if len(args) > 1 and isinstance(args[1], ReplicatedTensorSharding):
            del names[1:3]
        if len(args) > len(names):
            raise TypeError(f"TensorLocation takes {', '.join(names)}, not {args}.")
        given = dict(zip(names, args, strict=False))
        for name, value in ({"shardingDomain": CommGroup()} | given | kwargs).items():
            setattr(self, name, value)

    def serialize(self) -> list[int]:
        """As the SDK writes it in a node's attribute."""
        kinds = self.storage, self.loadTileSet, self.storageTileSet, self.replicatedTensorSharding
        domain = self.shardingDomain
        return [*map(int, kinds), int(domain.type), domain.replicaGroupSize]


@dataclass(init=False)
class TensorLocationSettings(Settings):
    """A location for one kind of tensor. Those below the sizes stay on chip, or whole."""

    location: TensorLocation
    minElementsForOffChip: int
    minElementsForReplicatedTensorSharding: int

    def __init__(
        self,
        location: TensorLocation | TensorStorage = TensorStorage.OnChip,
        minElementsForOffChip: int = 2,
        minElementsForReplicatedTensorSharding: int = 8192,
        *,
        storage: TensorStorage | None = None,
    ) -> None:
        where = location if storage is None else storage
        self.location = where if isinstance(where, TensorLocation) else TensorLocation(where)
        self.minElementsForOffChip = minElementsForOffChip
        self.minElementsForReplicatedTensorSharding = minElementsForReplicatedTensorSharding
