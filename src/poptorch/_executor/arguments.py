"""Bind a call's arguments to ``forward``, and check them against those it was compiled for."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch

from poptorch._errors import create_error, require
from tremula.capture.containers import PARSERS, children, custom_parser, flatten, rebuild

_Parameter = inspect.Parameter
_Shortcut = tuple[list[tuple[torch.dtype, torch.Size]], list[int] | None]
"""What each argument must be, and their order in the Program unless it is the same."""


@dataclass
class Args:
    """One call's arguments, with the defaults filled in."""

    args: list[Any] = field(default_factory=list)
    arg_names: list[str] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)

    def tensors(self) -> list[torch.Tensor]:
        return flatten((self.args, self.kwargs))

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> "Args":
        args, kwargs = rebuild((self.args, self.kwargs), tensors)
        return Args(args, self.arg_names, kwargs)


def registerGeometricCustomArgParsers() -> None:
    """Let PyTorch Geometric's graphs be arguments, if it is installed."""
    if importlib.util.find_spec("torch_geometric"):
        importlib.import_module("poptorch_geometric.types").registerCustomArgParsers()


def _notice_graphs(argument: Any) -> None:
    """The SDK imports PyG with ``poptorch``. That takes seconds, so we wait for the first graph."""
    graphs = sys.modules.get("torch_geometric.data.data")
    if graphs is None or graphs.BaseData in PARSERS or custom_parser(argument):
        return
    if isinstance(argument, graphs.BaseData):
        registerGeometricCustomArgParsers()
    for item in (children(argument) or {}).values():
        _notice_graphs(item)


class ArgsParser:
    """Gives an argument the same place whether it comes by position, by name or by default."""

    _parameters: Sequence[tuple[str, Any, Any]] = (
        ("args", _Parameter.VAR_POSITIONAL, None),
        ("kwargs", _Parameter.VAR_KEYWORD, None),
    )
    """Libraries' subclasses that skip ``__init__`` take any arguments."""

    def __init__(self, model: Callable[..., Any]) -> None:
        if not callable(model):
            raise TypeError(f"Expected a torch.nn.Module or a callable, not {type(model)}.")
        function = model.forward if isinstance(model, torch.nn.Module) else model
        try:
            signature = inspect.signature(function)
        except ValueError:  # Built-in functions have none.
            signature = inspect.signature(lambda *args, **kwargs: None)
        self._parameters = [(p.name, p.kind, p.default) for p in signature.parameters.values()]

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Args:
        _notice_graphs((args, kwargs))
        bound, used, unused = Args(), 0, dict(kwargs)
        for name, kind, default in self._parameters:
            if kind is _Parameter.VAR_POSITIONAL:
                bound.args += args[used:]
                bound.arg_names += (f"*{name}[{i}]" for i in range(len(args) - used))
                used = len(args)
            elif kind is _Parameter.VAR_KEYWORD:
                bound.kwargs |= unused
                unused = {}
            else:
                if used < len(args) and kind is not _Parameter.KEYWORD_ONLY:
                    require(name not in unused, f"Parameter {name} was passed more than once")
                    value, used = args[used], used + 1
                elif (value := unused.pop(name, default)) is _Parameter.empty:
                    raise create_error(f"Mandatory parameter {name} missing")
                if kind is _Parameter.KEYWORD_ONLY:
                    bound.kwargs[name] = value
                else:
                    bound.args.append(value)
                    bound.arg_names.append(name)
        if used < len(args) or unused:
            names = [name for name, _, _ in self._parameters]
            require(
                used == len(args) and len(args) + len(kwargs) <= len(names),
                f"Too many arguments provided: expected {names} ({len(names)}) "
                f"but got {len(args) + len(kwargs)}",
            )
            raise AssertionError(
                f"{next(iter(unused))} is not a valid parameter. Allowed values are {names}"
            )
        return bound


class Signature:
    """The arguments that a model was compiled for."""

    def __init__(self, parser: ArgsParser, first: Args) -> None:
        self._parser = parser
        self.arguments = first.with_tensors(first.tensors())  # The caller may reuse its containers.
        self._shortcuts: dict[tuple[Any, ...], _Shortcut | None] = {}
        """By the number of positional arguments, then the keywords."""

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[torch.Tensor]:
        """The call's tensors in the Program's order. Raises if it is unlike the first call."""
        form, given = (len(args), *kwargs), (*args, *kwargs.values()) if kwargs else args
        if (shortcut := self._shortcuts.get(form)) is not None:
            specs, order = shortcut
            for arg, (dtype, shape) in zip(given, specs):  # noqa: B905 - equal, and strict is slow
                if type(arg) is not torch.Tensor or arg.dtype is not dtype or arg.shape != shape:
                    break
            else:
                return given if order is None else [given[index] for index in order]
        tensors = self._match(args, kwargs)
        if form not in self._shortcuts:
            self._shortcuts[form] = self._shortcut(given, list(kwargs))
        return tensors

    def _match(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        first, call = self.arguments, self._parser(args, kwargs)
        if len(call.args) != len(first.args):
            _mismatch(
                f"Number of positional arguments mismatch: expected {len(first.args)} arguments "
                f"but got {len(call.args)}"
            )
        found: list[torch.Tensor] = []
        for name, expected, given in zip(first.arg_names, first.args, call.args, strict=True):
            _collect(name, expected, given, found)
        _check_keys("named arguments", first.kwargs, call.kwargs)
        for name, expected in first.kwargs.items():
            _collect(name, expected, call.kwargs[name], found)
        return found

    def _shortcut(self, given: Sequence[Any], keywords: Sequence[str]) -> _Shortcut | None:
        """Most calls pass only tensors. After one is bound, the rest need only their checks."""
        if any(type(arg) is not torch.Tensor for arg in given):
            return None
        distinct, split = [arg.detach() for arg in given], len(given) - len(keywords)
        matched = self._match(distinct[:split], dict(zip(keywords, distinct[split:], strict=True)))
        positions = {id(tensor): index for index, tensor in enumerate(distinct)}
        order = [positions.get(id(tensor), -1) for tensor in matched]
        if sorted(order) != list(range(len(given))):  # A default is a tensor.
            return None
        return [(x.dtype, x.shape) for x in given], None if order == sorted(order) else order


def _mismatch(problem: str) -> NoReturn:
    raise create_error(
        f"{problem}.\nThis error occurred because the inputs passed at runtime don't match the "
        "inputs used to compile the model.\nPass inputs like the first ones (a DataLoader needs "
        "drop_last=True), or call destroy() so that the next call compiles again."
    )


def _collect(name: str, expected: Any, given: Any, found: list[torch.Tensor]) -> None:
    parser = custom_parser(expected)
    if parser is None and isinstance(expected, torch.Tensor) and isinstance(given, torch.Tensor):
        _check_tensor(name, expected, given)
        found.append(given)
    elif type(expected) is not type(given):
        _mismatch(f"Type mismatch for {name}: expected {type(expected)} but got {type(given)}")
    elif parser is not None:
        old, new = flatten(expected), flatten(given)
        _check_length(name, old, new)
        for index, (old_tensor, new_tensor) in enumerate(zip(old, new, strict=True)):
            _check_tensor(f"{name}[{index}]", old_tensor, new_tensor)
        found += new
    elif (expected_items := children(expected)) is not None:
        if isinstance(expected, (tuple, list)):
            _check_length(name, expected, given)
        given_items = children(given) or {}
        _check_keys(name, expected_items, given_items)
        for key, item in expected_items.items():
            _collect(f"{name}[{key}]", item, given_items[key], found)
    elif not _same_constant(expected, given):
        _mismatch(f"Value mismatch for {name}: expected {expected} but got {given}")


def _check_tensor(name: str, old: torch.Tensor, new: torch.Tensor) -> None:
    if old.dtype != new.dtype:
        _mismatch(f"Data type mismatch for {name}: expected {old.dtype} but got {new.dtype}")
    if old.shape != new.shape:
        _mismatch(f"Shape mismatch for {name}: expected {old.shape} but got {new.shape}")


def _check_length(name: str, old: Sequence[Any], new: Sequence[Any]) -> None:
    if len(old) != len(new):
        _mismatch(f"Length mismatch for {name}: expected {len(old)} elements but got {len(new)}")


def _check_keys(name: str, old: dict[Any, Any], new: dict[Any, Any]) -> None:
    if old.keys() != new.keys():
        differences = {"Unexpected": new.keys() - old.keys(), "Missing": old.keys() - new.keys()}
        details = [
            f"{label} arguments: {', '.join(sorted(map(str, keys)))}"
            for label, keys in differences.items()
            if keys
        ]
        _mismatch(f"Keys mismatch for {name}: {'. '.join(details)}")


def _same_constant(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray):
        return np.array_equal(old, new, equal_nan=old.dtype.kind == "f")
    return old is new or bool(old == new) or (old != old and new != new)
