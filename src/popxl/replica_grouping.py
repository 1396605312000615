"""ReplicaGrouping: which replicas share a variable's value, or take part in a collective."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import popart
from popart._internal.variables import regular
from tremula.plan import Grouping

if TYPE_CHECKING:
    from popxl.ir import Ir

_RETRIEVAL = {
    None: popart.VariableRetrievalMode.OnePerGroup,
    "one_per_group": popart.VariableRetrievalMode.OnePerGroup,
    "all_replicas": popart.VariableRetrievalMode.AllReplicas,
}


class ReplicaGrouping:
    _ir: Ir
    assignment: list[int]
    """Each replica's group."""

    def __init__(self) -> None:
        raise RuntimeError("A ReplicaGrouping comes from `ir.replica_grouping`.")

    @classmethod
    def _from_params(
        cls, ir: Ir, stride: int = 1, group_size: int | None = None
    ) -> ReplicaGrouping:
        replicas = ir.replication_factor
        if not 0 < stride <= replicas or replicas % stride:
            raise ValueError(f"Stride must be a factor of the {replicas} replicas, not {stride}.")
        size = int(replicas // stride if group_size is None else group_size)
        if size < 1 or replicas % (size * stride):
            raise ValueError(
                f"Group size {size} with stride {stride} does not divide {replicas} replicas."
            )
        grouping = Grouping(size, int(stride) if size > 1 else 1)
        return cls._from_assignment(ir, [*map(grouping.group_of, range(replicas))])

    @classmethod
    def _from_assignment(cls, ir: Ir, assignment: Sequence[int]) -> ReplicaGrouping:
        sizes = collections.Counter(map(int, assignment))
        if len(set(sizes.values())) != 1:
            raise ValueError(f"All groups should have the same size, not {dict(sizes)}.")
        if list(sizes) != [*range(len(sizes))]:
            raise ValueError(f"Number groups from 0, as they first appear, not {list(sizes)}.")
        if len(assignment) != ir.replication_factor:
            raise ValueError(
                f"`assignment` has {len(assignment)} entries for {ir.replication_factor} replicas."
            )
        own = object.__new__(cls)
        own._ir, own.assignment = ir, [*map(int, assignment)]
        return own

    @property
    def num_groups(self) -> int:
        return max(self.assignment) + 1

    @property
    def group_size(self) -> int:
        return len(self.assignment) // self.num_groups

    @property
    def is_const(self) -> bool:
        """Whether a stride describes it. Collectives need that."""
        return regular(self.assignment) is not None

    @property
    def _grouping(self) -> Grouping:
        if (grouping := regular(self.assignment)) is None:
            raise NotImplementedError(
                f"{self} has a non-constant stride, so no collective can use it. See `const_rg`."
            )
        return grouping

    @property
    def stride(self) -> int:
        return self._grouping.stride

    @property
    def _members(self) -> list[list[int]]:
        replicas = range(len(self.assignment))
        return [[r for r in replicas if self.assignment[r] == g] for g in range(self.num_groups)]

    @property
    def const_rg(self) -> ReplicaGrouping:
        """The largest groups with a constant stride that each lie within one of these."""
        if self.is_const:
            return self
        gaps = [[b - a for a, b in itertools.pairwise(group)] for group in self._members]
        stride, replicas = min(map(min, gaps)), len(self.assignment)
        for size in range(math.gcd(self.group_size, replicas // stride), 1, -1):
            finer = Grouping(size, stride)
            pairs = {(finer.group_of(r), group) for r, group in enumerate(self.assignment)}
            if replicas % (size * stride) == 0 and len(pairs) == replicas // size:
                return self._ir.replica_grouping(stride, size)
        return self._ir.replica_grouping(1, 1)

    @property
    def to_device_map(self) -> list[int] | None:
        """For each group of ``const_rg``, the group here that it lies in."""
        return None if self.is_const else [self.assignment[g[0]] for g in self.const_rg._members]

    @property
    def to_host_map(self) -> list[int] | None:
        """For each group here, the first group of ``const_rg`` within it."""
        return None if self.is_const else [self.const_rg.assignment[g[0]] for g in self._members]

    def transpose(self) -> ReplicaGrouping:
        """The groups of replicas that have the same position in their groups here."""
        positions = {r: at for group in self._members for at, r in enumerate(group)}
        return self._from_assignment(self._ir, [positions[r] for r in sorted(positions)])

    @property
    def _pb_replica_grouping(self) -> popart.ReplicaGrouping:
        return popart.ReplicaGrouping(len(self.assignment), self.stride, self.group_size)

    def _to_variable_settings(self, retrieval_mode: str | None = None) -> popart.VariableSettings:
        return popart.VariableSettings(self.stride, self.group_size, retrieval(retrieval_mode))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplicaGrouping):
            return NotImplemented
        return (self._ir, self.assignment) == (other._ir, other.assignment)

    def __hash__(self) -> int:
        return hash((self._ir, *self.assignment))

    def __repr__(self) -> str:
        if not self.is_const:
            return f"ReplicaGrouping(assignment={self.assignment})"
        return (
            f"ReplicaGrouping(num_replicas={len(self.assignment)}, stride={self.stride}, "
            f"group_size={self.group_size}, num_groups={self.num_groups})"
        )


def retrieval(mode: str | None) -> popart.VariableRetrievalMode:
    if mode not in _RETRIEVAL:
        raise ValueError(f"Invalid retrieval_mode: {mode}. Use one_per_group or all_replicas.")
    return _RETRIEVAL[mode]
