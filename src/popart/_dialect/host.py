"""The operators of ``ai.graphcore`` that call the host."""

import contextlib

import torch
from torch import Tensor

from popart._dialect.table import macro, row
from popart._names import GRADIENT
from tremula.capture import is_capturing
from tremula.errors import InputError
from tremula.graph import Spec
from tremula.onnx import Lowering, Node, Value
from tremula.onnx.internal import signed
from tremula.ops import ctc_beam_search, host_call, print_tensor
from tremula.ops.control import only_if
from tremula.ops.printing import Format

_NOTATIONS = dict(enumerate(("auto", "fixed", "scientific", "none")))


@macro("PrintTensor")
def printed(lowering: Lowering, node: Node, x: Value) -> Value:
    layout = Format(
        node.get("summariseThreshold", 1000),
        node.get("edgeItems", 3),
        node.get("maxLineWidth", 75),
        node.get("digits", 8),
        node.choice("floatFormat", _NOTATIONS, 0),
        chr(node.get("separator", ord(" "))),
        (chr(node.get("openBracket", ord("["))), chr(node.get("closeBracket", ord("]")))),
    )
    title = node.get("title") or node.proto.input[0]
    backward = f"{title}_gradient" if node.get("title") else GRADIENT + title

    def show(node: Node, data: Tensor) -> Tensor:
        if data.is_meta and not is_capturing():
            return data
        with contextlib.nullcontext() if node.guard is None else only_if(node.guard):
            return print_tensor(data, title, bool(node.get("print_gradient", 1)), layout, backward)

    return lowering.emit(show, node, x, folds=False)


@row("Abort", folds=False)
def abort(node: Node, condition: Tensor | None = None) -> Tensor:
    stop = torch.ones((), dtype=torch.bool) if condition is None else (signed(condition) != 0).any()
    if not is_capturing():
        return stop

    def check(stop: Tensor) -> list[Tensor]:
        if stop:
            raise InputError(f"Abort Program: {node}")
        return [stop]

    return host_call(check, [node.guarded(stop, False)], [Spec((), torch.bool)])[0]


@row("CtcBeamSearchDecoder", folds=False)
def beam_search(node: Node, scores: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
    paths = node.get("top_paths", 1)
    if scores.is_meta and not is_capturing():
        time, batch, _ = scores.shape
        found = [scores.new_empty(batch, paths, *rest) for rest in ((), (), (time,))]
    else:
        settings = node.get("blank", 0), node.get("beam_width", 100), paths
        found = ctc_beam_search(scores, node.guarded(lengths.long(), 0), *settings)
    return found[0], found[1].to(torch.uint32), found[2].to(torch.uint32)
