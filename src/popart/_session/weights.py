"""The host's copy of the weights and of the optimiser's state."""

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx
import torch
from torch import Tensor

from popart._enums import VariableRetrievalMode
from popart._errors import popart_runtime_error
from popart._session.model import Model, numpy_type
from popart._session.optimizer import Binding
from tremula.onnx import from_numpy, from_proto, to_numpy
from tremula.runtime import launch, meeting, process_group
from tremula.runtime.executable import Executable


def read_device(
    executable: Executable, binding: Binding | None, names: Iterable[str]
) -> dict[str, Tensor]:
    """Weights and optimiser state, by their names in a model."""
    names = list(names)
    found = executable.read_state(name for name in names if name in executable.program.state)
    if binding is not None:
        if kept := [name for name in names if name in binding.state]:
            state = executable.read_optimizer_state()
            found |= {name: state[binding.state[name]] for name in kept}
        count = torch.tensor(float(executable.step))
        found |= {name: count for name in names if name in binding.steps}
    return found


def write_device(
    executable: Executable, binding: Binding | None, tensors: Mapping[str, Tensor]
) -> None:
    executable.write_state({n: x for n, x in tensors.items() if n in executable.program.state})
    if binding is not None:
        state = {key: tensors[name] for name, key in binding.state.items() if name in tensors}
        executable.write_optimizer_state(state)
        if counts := [int(tensors[name]) for name in binding.steps if name in tensors]:
            executable.step = max(counts)


def _compact(x: Tensor) -> Tensor:
    """A tensor whose elements are all equal takes no memory, as fresh optimiser state."""
    first = x.reshape(-1)[:1]
    return first.clone().view(()).expand(x.shape) if x.numel() and (x == first).all() else x


class HostWeights:
    """Tensors are replaced and never changed, and a failed write replaces none."""

    def __init__(
        self,
        model: Model,
        state: Mapping[str, Tensor],
        used: Collection[str],
        binding: Binding | None,
    ) -> None:
        """``used`` has the initializers that the Program depends on, frozen or not."""
        self._model, self._used, self._binding = model, used, binding
        self._unmade = {*binding.state, *binding.steps} if binding else set()
        self._saved = {n: x for n, x in model.initializers.items() if n in self._unmade}
        """The optimiser's state from earlier training, until the engine has made its own."""
        self.tensors = dict(state)
        """What the device can be given. The optimiser's state joins when it is prepared."""

    def add_optimizer_state(self, executable: Executable) -> None:
        """Its starting values, or those that the model holds from earlier training."""
        if self._binding is not None:
            names = [*self._binding.state, *self._binding.steps]
            fresh = read_device(executable, self._binding, names)
            self.tensors |= {name: _compact(fresh[name]) for name in names}
            self._unmade = set()
            self.reset(self._saved.values())
            self._saved = {}

    def get(self, name: str) -> Tensor:
        if name in self.tensors:
            return self.tensors[name]
        if name not in self._model.initializers:
            raise popart_runtime_error(
                f"The session has no weight '{name}'. The optimizer's state exists only after "
                "prepareDevice()."
            )
        return from_proto(self._model.initializers[name])

    def read(self, arrays: Mapping[str, np.ndarray], replicas: int) -> None:
        found = {}
        for name, array in arrays.items():
            x, settings = self.get(name), self._model.variables.get(name)
            if settings and settings.getRetrievalMode() is VariableRetrievalMode.AllReplicas:
                x = self.per_replica(name, x, range(replicas))
            _check_array(name, array, x)
            if not array.flags.writeable:
                raise popart_runtime_error(f"readWeights cannot fill '{name}': it is read-only.")
            found[name] = x
        for name, x in found.items():
            arrays[name].reshape(-1)[:] = to_numpy(x).reshape(-1)

    def per_replica(self, name: str, x: Tensor, replicas: range) -> Tensor:
        """With a first axis of replicas, in place of that of groups if it has one."""
        if self._binding is not None and name in self._binding.state:
            name = self._binding.state[name][0]
        if grouping := self._model.groups.get(name):
            return x[[grouping.group_of(replica) for replica in replicas]]
        return x.expand(len(replicas), *x.shape)

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        new = {}
        for name, array in arrays.items():
            old = self.get(name)
            _check_array(name, array, old)
            new[name] = from_numpy(array).view(old.shape)
        self._replace(new)

    def reset(self, initializers: Iterable[onnx.TensorProto], ignore_unknown: bool = False) -> None:
        new, early = {}, {}
        for proto in initializers:
            name = proto.name
            if name in self._unmade:
                early[name] = proto
                continue
            if name not in self.tensors and name not in self._model.initializers:
                if ignore_unknown:
                    continue
                raise popart_runtime_error(f"resetWeights, no tensor '{name}' in tensors")
            new[name], old = from_proto(proto), self.get(name)
            if (new[name].shape, new[name].dtype) != (old.shape, old.dtype):
                raise popart_runtime_error(
                    "Trying to reset weights using tensor with non matching tensor info. Tensor "
                    f"ID: {name}. The session has {_described(old)}, and the model has "
                    f"{_described(new[name])}."
                )
        self._replace(new)
        self._saved |= early

    def broadcast(self, root: int) -> None:
        """Among the launcher's instances, whether or not they train together."""
        place = launch.current()
        if not 0 <= root < place.count:
            raise popart_runtime_error(f"rootRank must be below {place.count}, but is {root}.")
        process_group.ensure(place.index, place.count)
        if place.count > 1:
            meeting.maximum()
            self.tensors = {n: meeting.broadcast(x, root) for n, x in sorted(self.tensors.items())}

    def _replace(self, new: Mapping[str, Tensor]) -> None:
        for name, x in new.items():
            if self._binding is not None and name in self._binding.steps:
                if not 0 <= float(x) < math.inf:
                    raise popart_runtime_error(f"'{name}' counts updates, but is {float(x)}.")
            elif self._is_constant(name) and not _same(x, self.get(name)):
                raise popart_runtime_error(
                    f"'{name}' is a constant of the compiled model, so it cannot change. "
                    "Make a new session from the model that has the new value."
                )
        self.tensors |= {name: x for name, x in new.items() if not self._is_constant(name)}

    def _is_constant(self, name: str) -> bool:
        return name in self._used and name not in self.tensors


def _same(x: Tensor, y: Tensor) -> bool:
    return to_numpy(x).tobytes() == to_numpy(y).tobytes()


def _described(x: Tensor) -> str:
    return f"{numpy_type(x.dtype)}{list(x.shape)}"


def _check_array(name: str, array: np.ndarray, x: Tensor) -> None:
    if array.size != x.numel() or array.dtype != numpy_type(x.dtype):
        raise popart_runtime_error(
            f"The weight '{name}' is {_described(x)}, but the PyWeightsIO has "
            f"{array.dtype}{list(array.shape)} for it."
        )
