"""Three ways to say which replicas share a value. All come down to a size and a stride."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from popart._enums import CommGroupType, VariableRetrievalMode
from popart._errors import popart_exception, popart_internal_exception
from tremula.plan import Grouping

__all__ = ["CommGroup", "ReplicaGrouping", "VariableSettings"]


def _require_positive(owner: str, values: dict[str, int]) -> None:
    for what, value in values.items():
        if value < 1:
            raise popart_exception(f"The {what} in a `popart::{owner}` must be a positive integer.")


class ReplicaGrouping:
    """``numReplicas`` replicas in groups of ``groupSize``, whose members lie ``stride`` apart."""

    def __init__(self, numReplicas: int, stride: int = 1, groupSize: int | None = None) -> None:
        size = numReplicas if groupSize is None else groupSize
        _require_positive(
            "ReplicaGrouping",
            {"number of replicas": numReplicas, "stride": stride, "group size": size},
        )
        if numReplicas % (stride * size):
            raise popart_exception(
                "The number of replicas in a `popart::ReplicaGrouping` must be divisible by the "
                "product of the stride and the group size."
            )
        self._replicas = int(numReplicas)
        self._grouping = Grouping(int(size), int(stride) if size > 1 else 1)

    def getNumReplicas(self) -> int:
        return self._replicas

    def getStride(self) -> int:
        return self._grouping.stride

    def getGroupSize(self) -> int:
        return self._grouping.size

    def getNumGroups(self) -> int:
        return self._grouping.count(self._replicas)

    def getGroupAt(self, replica: int) -> int:
        self._require_index("replica index", replica, self._replicas)
        return self._grouping.group_of(replica)

    def getIndexInGroupAt(self, replica: int) -> int:
        return self.getReplicasAt(self.getGroupAt(replica)).index(replica)

    def getReplicaAt(self, group: int, index: int = 0) -> int:
        self._require_index("index", index, self.getGroupSize())
        return self.getReplicasAt(group)[index]

    def getReplicasAt(self, group: int) -> list[int]:
        self._require_index("group index", group, self.getNumGroups())
        return [r for r in range(self._replicas) if self._grouping.group_of(r) == group]

    def getTranspose(self) -> "ReplicaGrouping":
        size, stride = self.getGroupSize(), self.getStride()
        if stride == 1:
            return ReplicaGrouping(self._replicas, size, self.getNumGroups())
        if size * stride == self._replicas:
            return ReplicaGrouping(self._replicas, 1, stride)
        raise popart_exception(
            f"The transpose of '{self}' cannot be represented as a `popart::ReplicaGrouping`."
        )

    def _require_index(self, what: str, index: int, limit: int) -> None:
        if not 0 <= index < limit:
            raise popart_exception(f"The requested {what} is outside the valid range for '{self}'.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReplicaGrouping) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._replicas, self._grouping))

    def __repr__(self) -> str:
        return (
            f"ReplicaGrouping(numReplicas={self._replicas}, stride={self.getStride()}, "
            f"groupSize={self.getGroupSize()})"
        )

    str = __repr__


@dataclass(init=False)
class CommGroup:
    """``CommGroup()``, ``CommGroup(type, replicaGroupSize)`` or ``CommGroup(grouping)``."""

    type: CommGroupType
    replicaGroupSize: int

    def __init__(
        self,
        type: CommGroupType | ReplicaGrouping = CommGroupType.All,
        replicaGroupSize: int = 0,
        *,
        grouping: ReplicaGrouping | None = None,
    ) -> None:
        source = grouping or type
        if isinstance(source, ReplicaGrouping):
            source, replicaGroupSize = _as_comm_group(source)
        self.type = CommGroupType(source)
        self.replicaGroupSize = replicaGroupSize

    def toReplicaGrouping(self, numReplicas: int) -> ReplicaGrouping:
        if self.type is CommGroupType.All:
            return ReplicaGrouping(numReplicas)
        if self.type is CommGroupType.Ungrouped:
            return ReplicaGrouping(numReplicas, 1, 1)
        size = self.replicaGroupSize
        orthogonal = self.type is CommGroupType.Orthogonal and 0 < size <= numReplicas
        return ReplicaGrouping(numReplicas, numReplicas // size if orthogonal else 1, size)


def _as_comm_group(grouping: ReplicaGrouping) -> tuple[CommGroupType, int]:
    size = grouping.getGroupSize()
    if size == 1:
        return CommGroupType.Ungrouped, 0
    if size == grouping.getNumReplicas():
        return CommGroupType.All, 0
    if grouping.getStride() == grouping.getNumGroups():
        return CommGroupType.Orthogonal, size
    if grouping.getStride() == 1:
        return CommGroupType.Consecutive, size
    raise popart_exception(f"The '{grouping}' cannot be converted to a `popart::CommGroup`.")


class VariableSettings:
    """Which replicas share a weight, and which of them return it.

    Give a CommGroup, or a stride and a group size, or neither; then, optionally, a retrieval mode.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = ("sharedVariableDomain_", "stride", "groupSize", "retrievalMode_", "mode")
        values = [*args, *(kwargs.pop(name) for name in names if name in kwargs)]
        self._mode = VariableRetrievalMode.OnePerGroup
        if values and isinstance(values[-1], VariableRetrievalMode):
            self._mode = values.pop()
        self._domain: CommGroup | None = None
        match values or [CommGroup()]:
            case [CommGroup(type=kind, replicaGroupSize=size)] if not kwargs:
                if kind in (CommGroupType.Consecutive, CommGroupType.Orthogonal) and size < 1:
                    raise popart_internal_exception(
                        f"VariableSettings had 1 errors! A {kind} needs a positive group size."
                    )
                self._domain, self._stride, self._size = CommGroup(kind, size), 0, size
            case [stride, size] if not kwargs:
                _require_positive("VariableSettings", {"stride": stride, "group size": size})
                self._stride, self._size = stride if size > 1 else 1, size
            case _:
                raise TypeError(f"Can not create VariableSettings from {args} and {kwargs}.")

    def verify(self) -> None:
        """Settings are checked when they are made and cannot change, so these are valid."""

    def isUsingCommGroup(self) -> bool:
        return self._domain is not None

    def getSharedVariableDomain(self) -> CommGroup:
        if self._domain is None:
            raise popart_exception(
                "The variable settings were not initialised using a `popart::CommGroup` instance."
            )
        return CommGroup(self._domain.type, self._size)

    def getCommGroupType(self) -> CommGroupType:
        return self.getSharedVariableDomain().type

    def getStride(self) -> int:
        return self._stride

    def getGroupSize(self) -> int:
        return self._size

    def getRetrievalMode(self) -> VariableRetrievalMode:
        return self._mode

    def getReplicaGrouping(self, numReplicas: int) -> ReplicaGrouping:
        if self._domain is None:
            return ReplicaGrouping(numReplicas, self._stride, self._size)
        return self._domain.toReplicaGrouping(numReplicas)

    def getGroupCount(self, replicaCount: int) -> int:
        return self.getReplicaGrouping(replicaCount).getNumGroups()

    def getRealGroupSize(self, replicaCount: int) -> int:
        return self.getReplicaGrouping(replicaCount).getGroupSize()

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        if self._mode is VariableRetrievalMode.AllReplicas:
            return replicaCount
        return self.getGroupCount(replicaCount)

    def getGroupRepresentative(self, group: int) -> int:
        if self._domain is None:
            enough = self._size * self._stride * (group + 1)
            return self.getReplicaGrouping(enough).getReplicaAt(group)
        spacing = {CommGroupType.All: 0, CommGroupType.Consecutive: self._size}
        return group * spacing.get(self._domain.type, 1)

    def groups(self, replicaCount: int) -> list[list[int]]:
        grouping = self.getReplicaGrouping(replicaCount)
        return [grouping.getReplicasAt(group) for group in range(grouping.getNumGroups())]

    def shapeOnReplica(self, full_shape: Sequence[int], replicaCount: int, name: str) -> list[int]:
        count = self.getGroupCount(replicaCount)
        if count == 1:
            return list(full_shape)
        if not len(full_shape) or full_shape[0] != count:
            outer = full_shape[0] if len(full_shape) else "none"
            raise popart_internal_exception(
                f"Return mismatch with possibly appended outer dimension ({outer}) of Tensor: "
                f'"{name}". should match numGroups: {count}'
            )
        return list(full_shape[1:])

    def shapeOnHost(self, replica_shape: Sequence[int], replicaCount: int) -> list[int]:
        count = self.getGroupCount(replicaCount)
        return list(replica_shape) if count == 1 else [count, *replica_shape]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VariableSettings) and vars(self) == vars(other)

    def __repr__(self) -> str:
        sharing = self._domain or f"stride={self._stride}, groupSize={self._size}"
        return f"VariableSettings({sharing}, {self._mode})"
