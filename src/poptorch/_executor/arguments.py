"""Bind a call's arguments to ``forward``, and check them against those it was compiled for."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch

from poptorch._errors import create_error, require
from tremula.capture.containers import children, custom_parser, flatten, rebuild

_Parameter = inspect.Parameter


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

    def match(self, call: "Args") -> list[torch.Tensor]:
        """The tensors of ``call`` in this one's order. Raises if anything else differs."""
        if len(call.args) != len(self.args):
            _mismatch(
                f"Number of positional arguments mismatch: expected {len(self.args)} arguments "
                f"but got {len(call.args)}"
            )
        found: list[torch.Tensor] = []
        for name, expected, given in zip(self.arg_names, self.args, call.args, strict=True):
            _collect(name, expected, given, found)
        _check_keys("named arguments", self.kwargs, call.kwargs)
        for name, expected in self.kwargs.items():
            _collect(name, expected, call.kwargs[name], found)
        return found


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
