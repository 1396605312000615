"""Turns one of PyTorch's optimisers into the engine's rule, which works in its own state."""

from collections.abc import Mapping
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from tremula import plan
from tremula._compile.guards import Borrowed
from tremula._compile.settings import Settings
from tremula._compile.tables import Unchanged
from tremula.graph import Key
from tremula.optim import pytorch

_CLASSES = {getattr(torch.optim, name): plan.PyTorch(name) for name in pytorch.FORMULAS}
_NUMBERS = (
    *("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "maximize"),
    *("alpha", "rho", "lr_decay"),
)
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
"""The rules' coefficients have float32's precision."""
_CLIP_EPS = 1e-6
_IMMUTABLE = {bool, int, float, tuple}
_FIRST = itemgetter(0)


class Members:
    """An optimiser's parameters, which its user may add to."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.parameters: list[Tensor] = []
        self.ids: frozenset[int] = frozenset()

    def look(self) -> None:
        now = [x for group in self._optimizer.param_groups for x in group["params"]]
        if len(now) != len(self.parameters) or not all(map(is_, now, self.parameters)):
            self.parameters, self.ids = now, frozenset(map(id, now))

    def drop_gradients(self) -> None:
        for x in self.parameters:
            if x.grad is not None:
                x.grad = None


class Update:
    """Valid for as long as the optimiser keeps its structure, and its state the same tensors."""

    @classmethod
    def of(
        cls, optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor], settings: Settings
    ) -> "Update | None":
        """None if the optimiser itself must take this step."""
        rule = _CLASSES.get(type(optimizer))
        if rule is None or any(x.dtype not in _TYPES for x in weights.values()):
            return None
        names = {id(x): name for name, x in weights.items()}
        members = [
            (index, names[id(x)], x)
            for index, group in enumerate(optimizer.param_groups)
            for x in group["params"]
            if id(x) in names
        ]
        if len(members) != len(names):  # One is listed twice.
            return None
        if not all(_prepare(optimizer, rule, index, x) for index, _, x in members):
            return None
        return cls(optimizer, rule, members, settings)

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        rule: plan.PyTorch,
        members: list[tuple[int, str, Tensor]],
        settings: Settings,
    ) -> None:
        groups = optimizer.param_groups
        own = vars(optimizer)
        places: list[Any] = [(own, "state", optimizer.state), (own, "param_groups", groups)]
        for index, group in enumerate(groups):
            places += [(groups, index, group), (group, "params", group["params"])]
            places += [(group["params"], *item) for item in enumerate(group["params"])]
        # Weights that began to train at different times have different bias corrections.
        cohorts: dict[tuple[int, float], list[str]] = {}
        leaders: dict[tuple[int, float], Any] = {}
        self._pairs: list[tuple[Any, Any]] = []
        """Each weight's count of steps, in the memory of its tensor, and that of its cohort."""
        self.homes: dict[Key, dict[str, Any]] = {}
        """The dictionary that holds each tensor of the state."""
        for index, name, x in members:
            count: Any = [0]
            if slots := pytorch.slots(rule, _structure(groups[index])):
                state = optimizer.state[x]
                places.append((optimizer.state, x, state))
                self.homes |= {Key("optimizer", (name, slot)): state for slot in slots}
                if rule.name != "SGD":
                    places.append((state, "step", state["step"]))
                    count = memoryview(state["step"].numpy().reshape(1))
            cohorts.setdefault((index, count[0]), []).append(name)
            self._pairs.append((count, leaders.setdefault((index, count[0]), count)))
        self._leaders = list(leaders.values())
        self._groups = [groups[index] for index, _ in cohorts]
        self._read = itemgetter(*(k for k in (*_NUMBERS, *pytorch.SWITCHES) if k in groups[0]))
        self._places, self._lists = places, [groups, *(group["params"] for group in groups)]
        self._switches = list(map(_switches, self._groups))
        self._last: Any = None
        self.sharded = settings.shard
        self.look()
        self.hyper: list[dict[str, float]] = []
        """A new list whenever a value has changed."""
        self.plan = plan.Optimizer(
            rule,
            tuple(map(_structure, self._groups, map(tuple, cohorts.values()))),
            (plan.Clip(settings.clip_norm, eps=_CLIP_EPS),) if settings.clip_norm else (),
            accumulator_dtype=None,
        )

    def look(self) -> None:
        """Take the state's present tensors as its own."""
        self.state = Borrowed({key: home[key.name[1]] for key, home in self.homes.items()})
        tensors = [(home, key.name[1], home[key.name[1]]) for key, home in self.homes.items()]
        self._unchanged = Unchanged(self._places + tensors, self._lists)

    def is_valid(self) -> bool:
        """Also brings ``hyper`` up to date."""
        if not self._unchanged() or not self.state():
            return False
        for count, leader in self._pairs:
            if count[0] != leader[0]:
                return False
        first = self.steps
        now = [*map(self._read, self._groups)], [count[0] - first for count in self._leaders]
        if self._last is not None and now == self._last:
            return True
        if list(map(_switches, self._groups)) != self._switches:
            return False
        self.hyper = list(map(_hyper, self._groups, now[1]))
        values = [x for group in self._groups for x in group.get("betas", ())]
        kinds = {type(x) for row in (values, *now[0]) for x in row}
        self._last = now if kinds <= _IMMUTABLE else None
        return True

    @property
    def steps(self) -> int:
        """The fewest that any weight has taken."""
        return int(min(map(_FIRST, self._leaders)))

    def count(self, steps: int) -> None:
        for count, _ in self._pairs:
            count[0] += steps


def _switches(group: Mapping[str, Any]) -> list[str]:
    return list(filter(group.get, ("weight_decay", *pytorch.SWITCHES)))


def _structure(group: Mapping[str, Any], weights: tuple[str, ...] = ()) -> plan.Group:
    zero = frozenset(() if group["weight_decay"] else ["weight_decay"])
    return plan.Group(weights, zero, switches=frozenset(filter(group.get, pytorch.SWITCHES)))


def _hyper(group: Mapping[str, Any], lead: float) -> dict[str, float]:
    values = {name: group[name] for name in _NUMBERS if name in group}
    values |= zip(("beta1", "beta2"), values.pop("betas", ()), strict=False)
    return {"lead": lead, **{name: float(value) for name, value in values.items()}}


def _prepare(optimizer: torch.optim.Optimizer, rule: plan.PyTorch, index: int, x: Tensor) -> bool:
    """Give a weight the state that its first step would, and tell whether the rule can use it."""
    group = optimizer.param_groups[index]
    counts_on_device = not x.is_cpu and (group.get("fused") or group.get("capturable"))
    if group.get("differentiable") or counts_on_device:
        return False
    slots = pytorch.slots(rule, _structure(group))
    if not slots:
        return True
    state = optimizer.state[x]
    if not any(value is not None for value in state.values()):
        if group.get("dampening"):
            return False
        if rule.name != "SGD":
            state["step"] = torch.tensor(0.0, dtype=torch.float32, device="cpu")
        start = optimizer.defaults.get("initial_accumulator_value", 0)
        state |= {slot: torch.full_like(x, start) for slot in slots}
    if rule.name != "SGD" and not (isinstance(state.get("step"), Tensor) and state["step"].is_cpu):
        return False
    for slot in slots:
        old = state.get(slot)
        if type(old) is not Tensor or (old.shape, old.dtype, old.device) != (
            x.shape,
            x.dtype,
            x.device,
        ):
            return False
        if old.stride() != x.stride():
            state[slot] = torch.empty_like(x).copy_(old)
    return True
