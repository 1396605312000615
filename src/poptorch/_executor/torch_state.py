"""The ``state`` of a ``torch.optim`` optimiser whose real state is an executable's."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from poptorch._executor.optimizer_state import DeviceState
from tremula import plan
from tremula.sdk.state_names import STEP, state_prefixes

_TORCH_NAMES: dict[type, dict[str, str]] = {
    plan.SGD: {"velocity": "momentum_buffer"},
    plan.Adam: {"mean": "exp_avg", "square": "exp_avg_sq"},
    plan.Adaptive: {"square": "square_avg", "average": "grad_avg", "velocity": "momentum_buffer"},
}


class TorchState(MutableMapping[Any, Any]):
    """Fetches itself when it is read, and has the entries that eager PyTorch would have."""

    def __init__(
        self, entries: Mapping[Any, Any], device: DeviceState, weights: Mapping[str, torch.Tensor]
    ) -> None:
        """``weights`` are the optimiser's, by name."""
        self.device = device
        self.behind = False
        self._entries: dict[Any, Any] = defaultdict(dict, entries)
        self._weights = weights
        names = _TORCH_NAMES[type(device.rule)]
        self._prefixes = {names[slot]: x for slot, x in state_prefixes(device.rule).items()}

    def send(self) -> None:
        tensors = {}
        for name, weight in self._weights.items():
            for key, x in self._entries.get(weight, {}).items():
                if key == "step":
                    tensors[STEP + name] = torch.as_tensor(x)
                elif key in self._prefixes and x is not None:
                    tensors[self._prefixes[key] + name] = x * self.device.state_scale
        if tensors:
            self.device.write(tensors)

    def fetch(self) -> dict[Any, Any]:
        device, behind, self.behind = self.device, self.behind, False
        if behind:
            tensors, _ = device.read()
            for name, weight in self._weights.items():
                found = {k: tensors.get(prefix + name) for k, prefix in self._prefixes.items()}
                entry = {key: x / device.state_scale for key, x in found.items() if x is not None}
                if entry:
                    counts = not isinstance(device.rule, plan.SGD)
                    step = {"step": torch.tensor(float(device.step))} if counts else {}
                    self._entries[weight] = step | entry
        return self._entries

    def __getitem__(self, weight: Any) -> Any:
        return self.fetch()[weight]

    def __setitem__(self, weight: Any, entry: Any) -> None:
        self.fetch()[weight] = entry

    def __delitem__(self, weight: Any) -> None:
        del self.fetch()[weight]

    def __contains__(self, weight: Any) -> bool:
        return weight in self.fetch()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetch())

    def __len__(self) -> int:
        return len(self.fetch())

    def __reduce__(self) -> tuple[Any, ...]:
        return self.fetch().__reduce__()  # type: ignore[return-value]
