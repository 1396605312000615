"""``POPTORCH_EXPORT_PROTO_FILE``: the forward pass of one micro-batch, written as ONNX."""

import importlib.util
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from poptorch._executor.devices import environment_flag
from poptorch._logging import logger
from tremula import files
from tremula.graph import Key, call
from tremula.ops.primitives import primitives
from tremula.program import Program


def write_if_asked(program: Program, state: Mapping[str, Tensor]) -> None:
    """A model that ONNX cannot express still runs, with a warning."""
    if not (name := os.environ.get("POPTORCH_EXPORT_PROTO_FILE")):
        return
    path = Path(name) if Path(name).suffix else Path(name, "model.proto")
    binary = environment_flag("POPTORCH_EXPORT_PROTO_AS_BINARY")
    modern = importlib.util.find_spec("onnxscript") is not None
    try:
        model = _to_onnx(program, state, modern)
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as stream:
            stream.write(model.SerializeToString() if binary else str(model).encode())
    except Exception as error:
        advice = "" if modern else " With onnxscript installed, more operators can be exported."
        logger.warning("POPTORCH_EXPORT_PROTO_FILE: %s was not written: %s%s", path, error, advice)
    else:
        logger.info("POPTORCH_EXPORT_PROTO_FILE set: saved the model to %s", path)


def _to_onnx(program: Program, state: Mapping[str, Tensor], modern: bool) -> Any:
    import onnx

    forward = _Forward(program)
    weights = {key.name: state[key.name].detach() for key in forward.keys if key.kind == "state"}
    weights |= {name: weights[name][0] for name in program.groups if name in weights}
    examples = [*(spec.empty().zero_() for spec in program.inputs), *weights.values()]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.random.fork_rng(devices=[]):
            torch.onnx.export(
                forward.eval(),
                tuple(examples),
                path := os.path.join(folder, "model.onnx"),
                input_names=[*_numbered("input", len(program.inputs)), *weights],
                output_names=_numbered("output", len(program.outputs)),
                dynamo=modern,
                verbose=False,
            )
        model = onnx.load(path)
    for given in [given for given in model.graph.input if given.name in weights]:
        values = weights[given.name].numpy(force=True)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, given.name))
        model.graph.input.remove(given)
    return model


def _numbered(name: str, count: int) -> list[str]:
    return [f"{name}/{index}" if index else name for index in range(count)]


class _Forward(torch.nn.Module):
    """Takes a Program's inputs and then its state, and returns its outputs."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        outputs = {key: x for key, x in program.graph.outputs.items() if key.kind == "output"}
        self._graph = program.graph.extract(dict(sorted(outputs.items())))
        self.keys = [Key("input", index) for index in range(len(program.inputs))]
        self.keys += [key for key in self._graph.inputs if key.kind == "state"]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = {**self._graph.constants, **dict(zip(self.keys, tensors, strict=True))}
        return tuple(self._graph.run(given.__getitem__, _with_aten).values())


def _with_aten(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if node.target in (primitives.watch.default, primitives.with_gradient.default):
        return args[0]
    if node.target is primitives.batch_norm.default:
        return _batch_norm(*args)
    if getattr(node.target, "namespace", None) == "tremula":
        raise NotImplementedError(f"ONNX has no operator for {node.target}.")
    return call(node, args, kwargs)


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    last = x.dim() - 1
    x, axes = x.transpose(1, last), list(range(last))
    mean = x.mean(axes)
    variance = (x - mean).square().mean(axes)
    y = (x - mean) * (variance + eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).transpose(1, last), mean, variance
