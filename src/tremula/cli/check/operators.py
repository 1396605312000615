"""Whether an operator exists, and can be captured, from PyTorch's tags and capture's tables."""

import ast
import importlib
import importlib.util
import re

import torch

from tremula.capture import extensions
from tremula.cli.check.names import Kind, Verdict

STATIC = "Keep the shape and mask instead, for example with torch.where()."
_DYNAMIC = f"The shape of its result depends on tensor values. {STATIC}"
_SIZED = {
    "bincount": ("minlength", 2),
    "one_hot": ("num_classes", 1),
    **{
        f"scatter{kind}": ("dim_size", 4)
        for kind in ("", "_sum", "_add", "_mul", "_mean", "_min", "_max", "_std", "_logsumexp")
    },
    **dict.fromkeys(("scatter_softmax", "scatter_log_softmax"), ("dim_size", 3)),
}
"""The argument that fixes the size of a function's result, and its position."""
_WRAPPERS = {
    "torch.unique",
    "torchvision.ops.nms",
    "torchvision.ops.batched_nms",
    "torch_geometric.utils.remove_self_loops",
    "torch_geometric.utils.add_remaining_self_loops",
    "torch_geometric.utils.coalesce",
    "torch_geometric.utils.subgraph",
}
"""Python functions round operators whose results' shapes depend on values."""
SEARCHES = {"torch_cluster.nearest"} | {
    f"{module}.{name}"
    for module in ("torch_cluster", "torch_geometric.nn", "torch_geometric.nn.pool")
    for name in extensions.SEARCHES
}
_EXTENSIONS = {"torch_sparse", *(str(name).partition("::")[0] for name in extensions.HANDLERS)}


def judge_library(library: str, name: str) -> Verdict | None:
    """``torch.ops.library.name``, wherever it is used."""
    if library == "poptorch":
        importlib.import_module(library)
    if hasattr(getattr(torch.ops, library, None), name) or library in _EXTENSIONS:
        return None
    if library == "poptorch":
        return Verdict(Kind.UNKNOWN, "There is no such operator here. Use poptorch's functions.")
    if library == "aten":
        return Verdict(Kind.MISSING, f"torch {torch.__version__} lacks it.")
    if importlib.util.find_spec(library) is not None:
        return None
    return Verdict(
        Kind.OPERATOR,
        f"No file or package supplies it. Write it under @torch.library.custom_op('{library}::"
        f"{name}') or, if it is compiled, describe its results with torch.library.register_fake.",
    )


def judge_call(function: str, call: ast.Call, is_method: bool) -> Verdict | None:
    """A call on values that only a run knows. A tensor's method goes by ``torch.method``."""
    parts = function.split(".")
    if parts[:2] == ["torch", "ops"] and len(parts) > 3:
        library, name = parts[2:4]
        if library in _EXTENSIONS:
            return _of_extension(library, name)
        function = f"torch.{name}" if library == "aten" else f"{library}.ops.{name}"
    package, name = function.partition(".")[0], function.rpartition(".")[2]
    keywords = {keyword.arg for keyword in call.keywords}
    count = len(call.args) + is_method
    if name in _SIZED and package == ("torch_scatter" if "scatter" in name else "torch"):
        size, position = _SIZED[name]
        unpacks = None in keywords or any(isinstance(x, ast.Starred) for x in call.args)
        if count > position or keywords & {size, "out"} or unpacks:
            return None
        return Verdict(Kind.DYNAMIC, f"The size of its result depends on values. Pass {size}.")
    if function in SEARCHES:
        return Verdict(Kind.DYNAMIC, "Import poptorch_geometric, which gives it a static form.")
    if package == "torch_cluster" or re.match(r"torch_scatter\b.*\.(segment|gather)_", function):
        return _of_extension(package, name.removesuffix("_cluster"))
    if function == "torch.where":
        lone = count + len(keywords) == 1 and not any(isinstance(x, ast.Starred) for x in call.args)
        return Verdict(Kind.DYNAMIC, _DYNAMIC) if lone else None
    if function in _WRAPPERS or (function == f"torch.{name}" and _has_dynamic_shape(name)):
        return Verdict(Kind.DYNAMIC, _DYNAMIC)
    return None


def _has_dynamic_shape(name: str) -> bool:
    family = getattr(torch.ops.aten, name, None)
    if not hasattr(family, "default"):  # Which overload a call means is not known.
        return False
    return torch.Tag.dynamic_output_shape in getattr(torch.ops.aten, name).default.tags


def _of_extension(library: str, name: str) -> Verdict | None:
    if f"{library}::{name}" in extensions.HANDLERS or library == "torch_spline_conv":
        return None
    if name in extensions.SEARCHES:
        advice = f"Call poptorch_geometric.ops.{name}."
    elif hasattr(importlib.import_module("poptorch"), name):
        advice = f"Call poptorch.{name}."
    else:
        advice = "Use scatter with dim_size, or index_select, or call it in the data set."
    return Verdict(Kind.DYNAMIC, f"Its compiled kernel reads tensor values. {advice}")
