"""During capture, gives each real tensor that the function meets a fake one, as state."""

import sys
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tremula._compile.lines import is_foreign
from tremula._compile.symbols import Formula, Symbol, Symbols, call_with_symbols, fixed
from tremula._torch.eager import is_transformed, outside_transforms
from tremula._torch.tracing import is_fake, real_tensors
from tremula.capture.recorder import Recorder
from tremula.errors import CaptureError, user_source
from tremula.graph import Key, Spec

_GRAD: Any = Tensor.grad
_REQUIRES_GRAD: Any = Tensor.requires_grad
_CHANGING_AUTOGRAD = {
    *(_GRAD.__get__, _GRAD.__set__, _REQUIRES_GRAD.__set__, Tensor.requires_grad_),
    *(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook),
}
_CHECKS = ("_check", "_check_with", "_assert", "_assert_async")
_LEAVING_GRADIENTS = {Tensor.backward, Tensor.retain_grad, torch.autograd.backward}


def check_plain(tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter):
        raise CaptureError(f"The function uses a {type(tensor).__name__}.", user_source())
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise CaptureError("The function uses a tensor that is not dense.", user_source())


class StandIns(TorchFunctionMode):
    """It also puts Symbols into the graph."""

    def __init__(
        self,
        recorder: Recorder,
        symbols: Symbols,
        reached: Container[int],
        trains: Container[int] | None,
    ) -> None:
        """``trains`` has the ids of the tensors that may train. None: all may."""
        super().__init__()
        self._recorder, self._symbols = recorder, symbols
        self._reached, self._trains = reached, trains
        self.tensors: dict[str, Tensor] = {}
        self.specs: dict[str, Spec] = {}
        self.parameters: set[str] = set()
        self.refusal: CaptureError | None = None
        """The first, which the function may have caught."""
        self._fakes: dict[int, Tensor] = {}
        self._reals: dict[int, Tensor] = {}
        recorder.stand_in = self._if_state

    def of(self, tensor: Tensor) -> Tensor:
        if is_fake(tensor) or is_transformed(tensor):
            return tensor
        if id(tensor) not in self._fakes:
            with real_tensors(), outside_transforms():
                self._adopt(tensor)
        return self._fakes[id(tensor)]

    def reshaped(self) -> bool:
        """Whether any has had its shape changed in place."""
        return any(self._fakes[id(x)].shape != self.specs[n].shape for n, x in self.tensors.items())

    def _if_state(self, tensor: Tensor) -> Tensor:
        """Below the functions, the real tensors include those that the capture itself has made."""
        known = id(tensor) in self._fakes or id(tensor) in self._reached
        return self.of(tensor) if known else tensor

    def _adopt(self, tensor: Tensor) -> None:
        check_plain(tensor)
        if tensor.is_conj() or tensor.is_neg():
            raise CaptureError(
                "The function uses a conjugate view, or its imaginary part. Keep a clone() of it.",
                user_source(),
            )
        recorder, name = self._recorder, str(len(self.tensors))
        if recorder.training and tensor.grad_fn is not None:
            raise CaptureError(
                "The function uses a tensor whose gradient goes to an earlier computation. "
                "Compute it inside the function, or detach() it.",
                user_source(),
            )
        self.tensors[name], self.specs[name] = tensor, Spec(tuple(tensor.shape), tensor.dtype)
        if tensor.requires_grad and (self._trains is None or id(tensor) in self._trains):
            self.parameters.add(name)
        make = recorder.parameter if name in self.parameters else recorder.input
        fake = self._fakes[id(tensor)] = make(Key("state", name), self.specs[name])
        self._reals[id(fake)] = tensor

    def _load(self, formula: Formula, dtype: torch.dtype) -> Tensor:
        with real_tensors():
            return self.of(self._symbols.tensor(formula, dtype))

    def _swapped(self, x: Any, nested: bool = False) -> Any:
        kind = type(x)
        if kind is tuple or kind is list:
            return kind([self._swapped(item, nested=True) for item in x])
        if kind is Symbol:
            return fixed(x) if nested else x
        return self.of(x) if isinstance(x, Tensor) else x

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        try:
            _check_call(function, args, kwargs or {})
            kwargs = {name: self._swapped(x) for name, x in (kwargs or {}).items()}
            real, args = args, tuple(map(self._swapped, args))
            if function == _REQUIRES_GRAD.__get__:
                return real[0].requires_grad
            if any(type(x) is Symbol for x in (*args, *kwargs.values())):
                result = call_with_symbols(function, args, kwargs, self._load)
            else:
                result = function(*args, **kwargs)
        except CaptureError as error:
            self.refusal = self.refusal or error
            raise
        return self._reals.get(id(result), result)  # ``self.count += 1`` stores nothing new.


def _may_word_a_check() -> bool:
    """Functions like ``torch._check`` are given their message, whether they need it or not."""
    frame: Any = sys._getframe(1)
    while frame.f_back and is_foreign(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return any(name.endswith(_CHECKS) for name in frame.f_code.co_names)


def _check_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    problem = None
    if function in _LEAVING_GRADIENTS or (function in _CHANGING_AUTOGRAD and not is_fake(args[0])):
        problem = "works with .grad, or changes what autograd does with a weight"
    elif function in (Tensor.__repr__, Tensor.__format__) and not _may_word_a_check():
        problem = "writes a tensor's values as text"
    elif kwargs.get("generator") is not None:
        problem = "draws from a torch.Generator of its own. Leave the generator out"
    elif kwargs.get("sparse") or kwargs.get("sparse_grad"):
        problem = "asks for a sparse gradient. With sparse=False, Tremula finds the rows itself"
    if problem:
        raise CaptureError(f"The function {problem}.", user_source())
