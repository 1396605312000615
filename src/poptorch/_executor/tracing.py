"""Run the user's ``forward`` once, under the engine's capture."""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from poptorch import _blocks
from poptorch._executor.anchors import Anchors
from poptorch._executor.arguments import Args, registerGeometricCustomArgParsers
from poptorch._executor.batching import micro_batch
from poptorch._executor.plan import total_replicas
from poptorch._hooks import compile_hooks
from poptorch._ops.context import Compilation, compiling
from poptorch._ops.hints import check_overlap
from poptorch.options import Options
from tremula._torch.tracing import is_fake
from tremula.capture import capture_module
from tremula.capture.containers import flatten, open_objects
from tremula.errors import CaptureError
from tremula.ops.normalization import strided_group_norm
from tremula.plan import Grouping
from tremula.program import Program
from tremula.report import Hint


@dataclass(frozen=True)
class Trace:
    program: Program
    result: Any
    """What ``forward`` returned: the containers to return the outputs in."""
    constants: dict[int, torch.Tensor]
    """Host tensors in the result, by position. They come back as they are."""
    hints: list[Hint]
    loss_marked_by_user: bool


def trace(
    model: Callable[..., Any],
    arguments: Args,
    options: Options,
    training: bool,
    groups: Mapping[str, Grouping],
    anchors: Anchors,
) -> Trace:
    strided = options._Popart.options.get("groupNormStridedChannelGrouping")
    results: list[Any] = []
    constants: dict[int, torch.Tensor] = {}
    compilation = Compilation(options, training, (), [])

    def call(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        bound = arguments.with_tensors(inputs)
        compilation.inputs = inputs
        with (
            compiling(compilation),
            _blocks.placing(options._execution_strategy),
            anchors.watching(model, inputs, training),
            compile_hooks(),
            _StridedGroupNorm() if strided else contextlib.nullcontext(),
        ):
            results.append(open_objects(model(*bound.args, **bound.kwargs), is_fake))
        tensors = flatten(results[0])
        check_overlap(compilation, tensors)
        constants.update({i: t for i, t in enumerate(tensors) if not is_fake(t)})
        return [
            tensor for i, tensor in enumerate(tensors) if i not in constants
        ] + anchors.outputs()

    examples = [micro_batch(tensor, options) for tensor in arguments.tensors()]
    module = model if isinstance(model, torch.nn.Module) else None
    replicas = total_replicas(options)
    try:
        program = capture_module(
            module, call, examples, training=training, groups=groups, replicas=replicas
        )
    except CaptureError as error:
        if not _lacked_static_graph_layers(error):
            raise
        registerGeometricCustomArgParsers()
        return trace(model, arguments, options, training, groups, anchors)
    if constants:
        warnings.warn("Output expected to be on the IPU but is on cpu", stacklevel=2)
    program = anchors.complete(program)
    return Trace(program, results[0], constants, compilation.hints, compilation.loss_marked_by_user)


def _lacked_static_graph_layers(error: CaptureError) -> bool:
    """The SDK imports ``poptorch_geometric`` unasked. We do once PyG's dynamic code has failed."""
    names = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__))
    in_pyg = any(name.startswith("torch_geometric.") for name in names)
    return in_pyg and "poptorch_geometric" not in sys.modules


class _StridedGroupNorm(TorchFunctionMode):
    """Puts channel ``c`` in group ``c % groups``, where PyTorch groups neighbours."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.nn.functional.group_norm, torch.group_norm):
            func = strided_group_norm
        return func(*args, **(kwargs or {}))
