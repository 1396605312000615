"""Names for where a tensor lives. ``remote_variable`` and its kin are what put one there."""

import enum
from dataclasses import dataclass

from popart._enums import TileSet as TileSet
from popart._internal.ir import ExecutionContext as ExecutionContext


class TensorStorage(enum.Enum):
    OnChip = "OnChip"
    OffChip = "OffChip"


class ReplicatedTensorSharding(enum.Enum):
    On = "On"
    Off = "Off"


@dataclass(frozen=True)
class TensorLocation:
    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
