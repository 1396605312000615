"""Keep the user's tensors in step with the executable's own copies of them.

Training does not copy weights back after each call. It marks them *stale*, by giving each a
subclass whose first use fetches the trained values and puts the original class back. So a
tensor that is up to date is an ordinary one, and pickles never see the subclass.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from poptorch._errors import create_error
from poptorch._executor.sharing import SharingState
from poptorch._executor.user_model import notice_clipping, training_calls
from poptorch._logging import logger
from tremula._torch.tracing import real_tensors, version
from tremula.capture.containers import flatten
from tremula.graph import Key
from tremula.program import Program
from tremula.runtime.interrupts import DeferredInterrupt

_OWNER = "_poptorch_stale_in"
_PROPERTIES = ("shape", "dtype", "device", "layout", "ndim", "requires_grad", "grad", "is_leaf")
_GET_GRADIENT = torch.Tensor.grad.__get__  # type: ignore[union-attr]
_READS_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name).__set__ for name in ("requires_grad", "grad")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "requires_grad_")),
}


def named_tensors(model: Any) -> dict[str, torch.Tensor]:
    if not isinstance(model, torch.nn.Module):
        return {}
    return {**dict(model.named_buffers()), **dict(model.named_parameters())}


class HostWeights:
    """Copies one executable's state to and from a model's tensors.

    Stale tensors refer to this, and so keep the trained values alive after the executor has
    gone. It refers to them, and to the executor, only weakly: there is no cycle to collect.
    """

    def __init__(self, program: Program, model: Any, seed: int | None, executor: Any) -> None:
        self._training_calls = training_calls(executor._user_model)
        self._calls_seen = self._training_calls.count
        tensors = _select(model, program.state)
        self.sharing = SharingState(program, tensors, seed, self._training_calls)
        self.state = self.sharing.state
        self._versions = _versions(tensors)
        self._names = tuple(program.state)
        self._changing = {*program.trainable, *program.written}
        self._executor = weakref.ref(executor)
        self._stale: dict[str, weakref.ref[torch.Tensor]] = {}
        self._all_marked = False
        self._only_stale = False

    @property
    def stale(self) -> bool:
        return bool(self._stale)

    @property
    def behind(self) -> bool:
        """Whether the model has been trained since its weights were last sent."""
        return self._calls_seen != self._training_calls.count

    def edited(self, model: Any) -> list[str]:
        """The tensors that the host has changed, and not sent."""
        now = _versions(named_tensors(model))
        return [name for name, seen in self._versions.items() if now.get(name) != seen]

    def note_training(self, model: Any) -> None:
        self._training_calls.count += 1
        if not self._all_marked:
            with DeferredInterrupt():
                self._mark(model)

    def _mark(self, model: Any) -> None:
        for name, tensor in named_tensors(model).items():
            if name in self._changing:
                if (other := vars(tensor).get(_OWNER)) is None:
                    tensor.__class__ = _stale_class(type(tensor))
                elif other is not self:
                    other._all_marked = False  # Two models train it, and the later call wins.
                vars(tensor)[_OWNER] = self
                self._stale[name] = weakref.ref(tensor)
        self._all_marked = True
        _with_stale_tensors.add(self)

    def fetch_stale(self) -> None:
        """Update the stale tensors, through the executor's method while it lives."""
        if (executor := self._executor()) is not None:
            logger.debug("Implicit copyWeightsToHost()")
            with self._implicitly():
                executor.copyWeightsToHost()
        if self._stale:
            self._fetch(self._own_stale_tensors())

    def to_host(self, model: Any) -> None:
        stale = self._own_stale_tensors()
        if self._only_stale:
            return self._fetch(stale)
        tensors = _select(model, self._names)
        apart = {
            name: tensor
            for name, tensor in tensors.items()
            if name in self._changing or not self.sharing.is_the_hosts(name, tensor)
        }
        self._fetch(stale | apart)
        self._versions = _versions(tensors)

    def to_device(self, model: Any, names: Iterable[str] | None = None) -> None:
        """Send the host's values as they are. For stale ones, that undoes the training."""
        logger.debug("Writing weights from host to IPU memory.")
        tensors = _select(model, self._names if names is None else names)
        held = self._own_stale_tensors()
        # Reading a tensor that is stale here would fetch it first.
        values = {
            name: _raw(t) if held.get(name) is t else t.detach() for name, t in tensors.items()
        }
        with DeferredInterrupt():
            self.sharing.write(tensors, values)
            self._unmark(tensors)
        self._versions |= _versions(tensors)
        if names is None:
            self._calls_seen = self._training_calls.count

    @contextlib.contextmanager
    def _implicitly(self) -> Iterator[None]:
        self._only_stale = True
        try:
            yield
        finally:
            self._only_stale = False

    def _own_stale_tensors(self) -> dict[str, torch.Tensor]:
        alive = ((name, ref()) for name, ref in self._stale.items())
        return {name: t for name, t in alive if t is not None and vars(t).get(_OWNER) is self}

    def _fetch(self, tensors: dict[str, torch.Tensor]) -> None:
        logger.debug("Writing weights from IPU to host.")
        values = {name: self.state.read(Key("state", name)) for name in tensors}
        with DeferredInterrupt():  # Or some weights would be new, and others old.
            self._unmark(list(self._stale))
            for name, tensor in tensors.items():
                _overwrite(name, tensor, values[name])

    def _unmark(self, names: Iterable[str]) -> None:
        own = self._own_stale_tensors()
        for name in names:
            if self._stale.pop(name, None) is not None:
                self._all_marked = False
            if name in own:
                del vars(own[name])[_OWNER]
                own[name].__class__ = type(own[name]).__bases__[0]


_with_stale_tensors: weakref.WeakSet[HostWeights] = weakref.WeakSet()


def fetch_everything() -> None:
    """Leave no tensor stale. A capture must not meet one, even outside its own model."""
    for weights in list(_with_stale_tensors):
        if weights.stale:
            weights.fetch_stale()


def _select(model: Any, names: Iterable[str]) -> dict[str, torch.Tensor]:
    tensors = named_tensors(model)
    try:
        return {name: tensors[name] for name in names}
    except KeyError as missing:
        raise create_error(
            f"The model no longer has {missing}, which it had when it was compiled. "
            "Call destroy() before changing a model's structure."
        ) from None


def _versions(tensors: dict[str, torch.Tensor]) -> dict[str, tuple[int, int]]:
    with real_tensors():  # Or a stale tensor would fetch its value.
        return {name: (id(x), 0 if x.is_inference() else version(x)) for name, x in tensors.items()}


def _overwrite(name: str, tensor: torch.Tensor, value: torch.Tensor) -> None:
    if tensor.shape != value.shape:
        raise create_error(
            f"{name} has shape {tuple(tensor.shape)}, but was compiled with {tuple(value.shape)}. "
            "Call destroy() before changing a model's structure."
        )
    if 0 in tensor.stride() and not tensor.is_contiguous():  # Expanded, so it cannot be written.
        tensor.data = value.to(tensor)
    else:
        tensor.data.copy_(value)


def _without_fetching(func: Callable[..., Any], args: Any, kwargs: Any = None) -> Any:
    return torch.Tensor.__torch_function__(func, (), args, kwargs)


def _raw(tensor: torch.Tensor) -> torch.Tensor:
    return _without_fetching(torch.Tensor.detach, (tensor,))


def _refresh(tensors: Iterable[torch.Tensor]) -> bool:
    found = False
    for tensor in tensors:
        if (owner := vars(tensor).get(_OWNER)) is not None:
            owner.fetch_stale()
            found = True
    return found


def _torch_function(
    cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if func in _READS_NO_VALUES:
        if func == _GET_GRADIENT:
            notice_clipping()
        return _without_fetching(func, args, kwargs)
    if not _refresh(flatten((args, kwargs))):
        fetch_everything()  # The tensor is somewhere unusual, such as inside a slice.
        return _without_fetching(func, args, kwargs)
    return func(*args, **(kwargs or {}))


def _reduce_ex(self: torch.Tensor, protocol: int) -> Any:
    _refresh([self])
    return self.__reduce_ex__(protocol)


def _deepcopy(self: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
    _refresh([self])
    return copy.deepcopy(self, memo)


@functools.cache
def _stale_class(original: type) -> type:
    members = {
        "__torch_function__": classmethod(_torch_function),
        "__reduce_ex__": _reduce_ex,
        "__deepcopy__": _deepcopy,
    }
    return type(original.__name__, (original,), members)
