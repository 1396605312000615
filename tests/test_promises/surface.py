"""The public surface, as lines of text: names with their signatures, and commands' flags."""

import argparse
import contextlib
import enum
import importlib
import inspect
import sys
from collections import deque
from inspect import Parameter
from pathlib import Path
from unittest import mock

PACKAGES = ("poptorch", "popart", "popart_core", "popdist", "tremula")
MODULES = (
    *("poptorch", "poptorch.enums", "poptorch.ops", "poptorch.optim", "poptorch.options"),
    *("poptorch.poptorch_core", "poptorch.profiling", "poptorch.testing"),
    *("popart", "popart.session", "popart_core"),
    *("popdist", "popdist.collectives", "popdist.horovod", "popdist.popart", "popdist.poptorch"),
    "tremula.collectives",
)
# Of the engine, only what the manual names; and objects whose members exist only on an instance.
OTHERS = (
    *("tremula.files.replacing", "tremula.onnx.load_model", "tremula.onnx.import_model"),
    *("tremula.onnx.lower", "tremula.onnx.Dialect", "tremula.onnx.STANDARD.row"),
    *("tremula.onnx.STANDARD.macro", "tremula.onnx.backend.prepare"),
    *("tremula.onnx.backend.run_model", "tremula.onnx.backend.supports_device"),
    *("poptorch.Options()", "popart.SessionOptions()", "popart.Builder()"),
)
COMMANDS = {
    "poprun": ("tremula.poprun.main", "main", []),
    **{
        f"tremula {name}": ("tremula.cli.main", "main", [name])
        for name in ("run", "check", "devices", "cache", "doctor")
    },
    "train.py": ("classifier.arguments", "for_training", []),
    "validate.py": ("classifier.arguments", "for_validation", []),
    "run_benchmark.py": ("classifier.arguments", "for_benchmark", []),
}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def find(path):
    for module in (*MODULES, "tremula.files", "tremula.onnx.backend"):
        importlib.import_module(module)
    return eval(path, {name: sys.modules[name] for name in PACKAGES})


def _is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] in PACKAGES


def _plain(default):
    if default is Parameter.empty or type(default) in (type(None), bool, int, str):
        return default
    if isinstance(default, enum.Enum):
        return default.name
    return repr(default) if type(default) in (float, tuple) else "..."


def signature(thing):
    """Without annotations, and with defaults that can be written down. None for a mere value."""
    if not callable(thing) or not _is_ours(thing) or isinstance(thing, enum.EnumMeta):
        return None
    with contextlib.suppress(ValueError):  # An exception that keeps its base's constructor.
        parameters = inspect.signature(thing).parameters.values()
        return inspect.Signature(
            [Parameter(p.name, p.kind, default=_plain(p.default)) for p in parameters]
        )


def broken_calls(old, new):
    """The parameters for whose sake a call that suited ``old`` now fails, or changes meaning."""
    places = [p.name for p in new.parameters.values() if p.kind in _POSITIONAL]
    kinds = {p.kind for p in new.parameters.values()}
    for place, was in enumerate(old.parameters.values()):
        now = new.parameters.get(was.name)
        if was.kind in _VARIADIC:
            kept = was.kind in kinds
        else:
            kept = now is not None and was.default in (Parameter.empty, now.default)
            kept = kept and now.kind in (was.kind, Parameter.POSITIONAL_OR_KEYWORD)
            kept = kept and (was.kind not in _POSITIONAL or places.index(was.name) == place)
        if not kept:
            yield was.name
    for name, now in new.parameters.items():
        required = now.default is Parameter.empty and now.kind not in _VARIADIC
        if required and name not in old.parameters:
            yield name


def _members(thing):
    if inspect.ismodule(thing):
        own = [n for n, x in vars(thing).items() if getattr(x, "__module__", "") == thing.__name__]
        return getattr(thing, "__all__", own)
    if isinstance(thing, enum.EnumMeta):
        return thing.__members__
    if isinstance(thing, type):
        return {name for base in thing.__mro__ if _is_ours(base) for name in vars(base)}
    if _is_ours(type(thing)) and not isinstance(thing, enum.Enum):
        return {*_members(type(thing)), *getattr(thing, "__dict__", ())}
    return ()


def names():
    """An object's members are listed under the first of its names."""
    waiting = deque((path, find(path)) for path in (*MODULES, *OTHERS))
    seen = {}
    while waiting:
        path, thing = waiting.popleft()
        yield f"{path} {signature(thing) or ''}".strip()
        if id(thing) in seen or path.startswith("tremula.onnx"):
            continue
        seen[id(thing)] = thing
        for name in sorted(_members(thing)):
            with contextlib.suppress(AttributeError):
                if not name.startswith("_"):
                    waiting.append((f"{path}.{name}", getattr(thing, name)))


def flags(command):
    """Those that ``--help`` hides, too."""
    module, function, words = COMMANDS[command]
    application = str(Path(__file__).parents[2] / "examples/cnn")
    with (
        mock.patch.object(sys, "path", [application, *sys.path]),
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        getattr(importlib.import_module(module), function)([*words, "--help"])
    return set(print_help.call_args.args[0]._option_string_actions)
