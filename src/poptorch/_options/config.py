"""Options from text: files of calls, and JSON. Both are parsed, and neither is executed."""

import ast
import codecs
import contextlib
import inspect
import io
import json
import operator
import os
import re
import tokenize
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from poptorch import enums
from poptorch._errors import ConfigFileError, Error
from poptorch._logging import logger
from poptorch._options import strategies, validation
from poptorch._options.base import Freezable
from poptorch._options.groups import TensorLocationSettings
from tremula.errors import describe_source

FAULTS = (
    SyntaxError,
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    Error,
)
_SETTINGS = (Freezable, strategies.Stage, strategies.Phase, strategies._IExecutionStrategy)
_ENUMS = {name: getattr(enums, name) for name in enums.__all__}
_CLASSES = (
    TensorLocationSettings,
    strategies.Stage,
    strategies.Phase,
    strategies.PipelinedExecution,
    strategies.ShardedExecution,
    strategies.ParallelPhasedExecution,
    strategies.SerialPhasedExecution,
)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
}


class _Namespace(dict[str, Any]):
    """Stands for a module, and holds only the names that a setting can need."""


_MEMBERS = {name: _Namespace(kind.__members__) for name, kind in _ENUMS.items()}
_GLOBALS: dict[str, Any] = {
    "poptorch": _Namespace(
        _MEMBERS | {kind.__name__: kind for kind in _CLASSES}, enums=_Namespace(_MEMBERS)
    ),
    "torch": _Namespace(
        half=torch.half, float=torch.float, float16=torch.half, float32=torch.float
    ),
    **{kind.__name__: kind for kind in (int, float, bool, set, list, tuple, dict)},
}


def _member(owner: Any, name: str) -> Any:
    if isinstance(owner, _Namespace) and name in owner:
        return owner[name]
    if isinstance(owner, _SETTINGS) and (name in ("_Popart", "_popart") or name[:1] != "_"):
        return getattr(owner, name)
    raise AttributeError(f"{name!r} is not an option, nor a value that an option takes")


def _switch(value: Any) -> Any:
    """Python would take the text "False" for true."""
    if not isinstance(value, str):
        return value
    if (word := value.strip().lower()) not in ("true", "false"):
        raise ValueError(f"{value!r} is neither True nor False")
    return word == "true"


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is bool:
        args = tuple(map(_switch, args))
    elif inspect.ismethod(function):
        signature = inspect.signature(function)
        with contextlib.suppress(TypeError):  # The call itself says it better.
            bound = signature.bind(*args, **kwargs)
            for name, given in bound.arguments.items():
                if signature.parameters[name].annotation in (bool, bool | None):
                    bound.arguments[name] = _switch(given)
            args, kwargs = bound.args, bound.kwargs
    return function(*args, **kwargs)


def _evaluate(node: ast.expr, names: dict[str, Any]) -> Any:
    def value(child: ast.expr) -> Any:
        return _evaluate(child, names)

    match node:
        case ast.Constant(constant):
            return constant
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Attribute(owner, name):
            return _member(value(owner), name)
        case ast.Call(function, args, keywords) if all(keyword.arg for keyword in keywords):
            named = {str(keyword.arg): value(keyword.value) for keyword in keywords}
            return _call(value(function), *map(value, args), **named)
        case ast.List(items):
            return list(map(value, items))
        case ast.Tuple(items):
            return tuple(map(value, items))
        case ast.Set(items):
            return set(map(value, items))
        case ast.Dict(keys, items) if None not in keys:
            return {value(k): value(v) for k, v in zip(keys, items, strict=True) if k}
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](value(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](value(left), value(right))
    raise ValueError(
        f"{ast.unparse(node)} is not allowed. Write one call on each line, with literal "
        "values and PopTorch's enumerations, strategies and locations as arguments"
    )


def _check_characters(command: str) -> None:
    if "\N{REPLACEMENT CHARACTER}" not in command and "\0" not in command:
        return
    with contextlib.suppress(tokenize.TokenError):
        for token in tokenize.generate_tokens(io.StringIO(command).readline):
            if token.type == tokenize.COMMENT:
                return _check_characters(command[: token.start[1]])
    raise ValueError("this line is not UTF-8 text. Save the file as UTF-8")


def apply_call(command: str, options: Any) -> None:
    """It raises one of ``FAULTS``."""
    names = _GLOBALS | {"options": options}
    _check_characters(command)
    for statement in ast.parse(command).body:
        match statement:
            case ast.Expr(ast.Call() as call):
                _evaluate(call, names)
            case ast.Assign([ast.Attribute(owner, name)], new) if name[:1] != "_":
                _evaluate(owner, names).set(**{name: _evaluate(new, names)})
            case _:
                raise ValueError("this sets nothing. Write a call, such as deviceIterations(4)")
    validation.check_counts(options._values | options.Training._values)


def explain(error: BaseException) -> str:
    detail = error.msg if isinstance(error, SyntaxError) else str(error)
    return "unexpected EOF while parsing" if detail.endswith("was never closed") else detail


def read_calls(path: str | os.PathLike[str]) -> list[tuple[int, str]]:
    """With their lines' numbers. UTF-8, or the UTF-16 that Windows marks; comments in anything."""
    data = Path(path).read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", "replace")
    lines = enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1)
    return [(number, f"options.{line}") for number, line in lines if line and line[0] != "#"]


def load_file(options: Any, path: str | os.PathLike[str]) -> None:
    """Apply a file of calls, one to a line. A bad line leaves the options as they were."""
    options.checkIsFrozen()
    commands = read_calls(path)
    if not commands:
        logger.warning("%s sets no option: it is empty, or holds only comments.", os.fspath(path))
    for target in (options.clone(), options):
        for position, (number, command) in enumerate(commands, 1):
            try:
                apply_call(command, target)
            except FAULTS as error:
                # The SDK's text counts only the lines that hold a call; the true line follows it.
                raise ConfigFileError(
                    f"{type(error).__name__} at line {position} of {os.path.basename(path)}: "
                    f"{explain(error)}\n> {command}{describe_source(f'{os.fspath(path)}:{number}')}"
                ) from None


def _decode(value: Any) -> Any:
    if isinstance(value, str):
        kind, _, member = value.partition(".")
        return _MEMBERS.get(kind, _Namespace()).get(member, value)
    return value


def load_json(options: Any, text: str) -> None:
    """Apply ``{"Group.method": argument}``, where a list stands for several arguments."""
    calls = json.loads(text)
    if not isinstance(calls, dict):
        raise ValueError(f'Expected a JSON object such as {{"deviceIterations": 4}}, not {text}')
    for path, value in calls.items():
        method = options
        for name in path.split("."):
            method = _member(method, name)
        _call(method, *map(_decode, value if isinstance(value, list) else [value]))
