"""Makes bad data an error that the runtime can raise.

In compiled code, an index out of range would abort the process. So each index is checked
and replaced by a harmless one, and the graph gains a ``Key("check", n)`` output that holds
an offending value, or ``PASSED``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch.functional import bind_arguments
from tremula._torch.tracing import retrace
from tremula.capture.ctc import CTC_LOSS
from tremula.graph import Graph, Key, ancestors, call, descendants, is_view, tensors_in, value
from tremula.program import RANDOM, Program, note
from tremula.transforms.indexing import lone_mask, masked_rows

aten = torch.ops.aten
PASSED = torch.iinfo(torch.int64).min


@dataclass(frozen=True)
class Check:
    message: str
    """May hold ``{value}``."""
    source: str | None


class _Checker:
    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.results: dict[Key, Tensor] = {}
        self.source: str | None = None

    def require(self, good: Tensor, values: Tensor | int, message: str) -> None:
        if good.numel():
            values = values.long().clamp(min=PASSED + 1) if isinstance(values, Tensor) else values
            self.results[Key("check", len(self.checks))] = torch.where(good, PASSED, values).amax()
            self.checks.append(Check(message, self.source))

    def within(
        self, index: Tensor, low: int, size: int, message: str, ignored: int | None = None
    ) -> Tensor:
        shape = index.shape
        for axis in range(index.dim()):  # Check a broadcast index once.
            if index.stride(axis) == 0 and shape[axis] > 1:
                index = index.narrow(axis, 0, 1)
        good = (index >= low) & (index < size)
        if ignored is not None:
            good = good | (index == ignored)
        self.require(good, index, message)
        return torch.where(good, index, 0).expand(shape)

    def index(self, index: Tensor, size: int, negative: bool = False) -> Tensor:
        message = (
            f"Index {{value}} is out of range for a dimension of size {size}. "
            "Check the data that the index comes from."
        )
        return self.within(index, -size if negative else 0, size, message)


Rule = Callable[[_Checker, dict[str, Any]], dict[str, Any]]
"""Returns the arguments to replace."""


def _labels(name: str, scores: str, axis: int) -> Rule:
    def rule(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
        classes = a[scores].shape[axis if a[scores].dim() > 1 else 0]
        message = (
            f"Label {{value}} is out of range: the model has {classes} classes, numbered from 0. "
            "Correct the label, or skip it with the loss's ignore_index."
        )
        return {name: checker.within(a[name], 0, classes, message, a.get("ignore_index"))}

    return rule


def _multilabel(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
    classes = a["self"].shape[-1] if a["self"].dim() else 1
    message = (
        f"Label {{value}} is out of range: the model has {classes} classes, numbered from 0. "
        "Correct the label, or end the list of labels with -1."
    )
    return {"target": checker.within(a["target"], -1, classes, message)}


def _ctc(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
    (steps, _, classes), longest = a["log_probs"].shape, a["targets"].shape[1]
    replaced = {
        name: checker.within(
            a[name], 0, most + 1, f"The CTC loss's {name} must be from 0 to {most}, not {{value}}."
        )
        for name, most in (("input_lengths", steps), ("target_lengths", longest))
    }
    used = torch.arange(longest) < replaced["target_lengths"][:, None]
    message = f"Label {{value}} is out of range: the model has {classes} classes, numbered from 0."
    return replaced | {"targets": checker.within(a["targets"] * used, 0, classes, message)}


def _embedding(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
    rows = a["weight"].shape[0]
    message = (
        f"Index {{value}} is out of range for an embedding of {rows} rows. "
        "Correct the index, or raise num_embeddings."
    )
    return {"indices": checker.within(a["indices"], 0, rows, message)}


def _along_dim(negative: bool = False) -> Rule:
    def rule(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
        size = a["self"].shape[a["dim"]] if a["self"].dim() else 1
        return {"index": checker.index(a["index"], size, negative)}

    return rule


def _flat(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
    return {"index": checker.index(a["index"], a["self"].numel(), negative=True)}


def _subscripts(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
    axis, indices = 0, []
    for index in a["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            index = checker.index(index, a["self"].shape[axis], negative=True)
        indices.append(index)
        axis += index.dim() if is_mask else 1
    return {"indices": indices}


def _assignment(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
    if (axis := lone_mask(a["indices"])) is not None:
        mask = a["indices"][axis]
        if (count := masked_rows(a["self"], mask, a["values"]).shape[axis]) != 1:
            message = f"A mask selects {{value}} elements, but {count} values are assigned to them."
            checker.require(mask.sum() == count, mask.sum(), message)
    return _subscripts(checker, a)


def _masked_scatter(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
    count = a["source"].numel()
    wanted = torch.broadcast_tensors(a["mask"], a["self"])[0].sum()
    message = f"The mask of masked_scatter selects {{value}} elements, but the source has {count}."
    checker.require(wanted <= count, wanted, message)
    return {"mask": a["mask"] & (wanted <= count)}


def _unpool(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
    return {"indices": checker.index(a["indices"], torch.Size(a["output_size"]).numel())}


def _division(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
    divisor = a["other"]
    if not isinstance(divisor, Tensor) or a.get("rounding_mode", "floor") is None:
        return {}
    if torch.result_type(a["self"], divisor).is_floating_point:
        return {}
    checker.require(divisor != 0, 0, "Integer division by zero. Check the divisor's data.")
    return {"other": torch.where(divisor == 0, 1, divisor)}


def _probabilities(checker: _Checker, a: dict[str, Any]) -> dict[str, Any]:
    replaced = {}
    for name, noun in (("self", "input"), ("target", "target")):
        good = (a[name] >= 0) & (a[name] <= 1)
        checker.require(
            good,
            0,
            f"The {noun} of a binary cross entropy is not between 0 and 1. Apply a sigmoid to "
            "scores, or use binary_cross_entropy_with_logits.",
        )
        replaced[name] = torch.where(good, a[name], 0.5)
    return replaced


_RULES: dict[Any, Rule] = {
    **dict.fromkeys(
        (aten.nll_loss_forward, aten.nll_loss2d_forward, aten.multi_margin_loss),
        _labels("target", "self", 1),
    ),
    aten.multilabel_margin_loss_forward: _multilabel,
    CTC_LOSS: _ctc,
    **dict.fromkeys(
        (aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only), _embedding
    ),
    **dict.fromkeys(
        (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce), _along_dim()
    ),
    **dict.fromkeys(
        (aten.index_select, aten.index_add, aten.index_copy, aten.index_reduce), _along_dim()
    ),
    aten.index_fill: _along_dim(negative=True),
    **dict.fromkeys((aten.take, aten.put), _flat),
    aten.index: _subscripts,
    aten.index_put: _assignment,
    aten.masked_scatter: _masked_scatter,
    **dict.fromkeys((aten.max_unpool2d, aten.max_unpool3d), _unpool),
    **dict.fromkeys((aten.div, aten.floor_divide, aten.remainder, aten.fmod), _division),
    aten.binary_cross_entropy: _probabilities,
}


_ORDERINGS = (aten.lt, aten.le, aten.gt, aten.ge)
_UNINITIALISED = (aten.empty_like, aten.new_empty, aten.new_empty_strided)


def _any(test: Callable[[Tensor], Tensor], values: Any) -> Tensor | None:
    flags = [test(t.detach()).any() for t in tensors_in(values) if t.is_floating_point()]
    return torch.stack(flags).any() if flags else None


def _check_floats(checker: _Checker, node: fx.Node, operands: Any, result: Any) -> None:
    """IEEE 754's exceptions: invalid operation, division by zero, and overflow."""
    family = getattr(node.target, "overloadpacket", None)
    had_nan = _any(torch.isnan, operands)
    if had_nan is None or family in _UNINITIALISED:
        return
    if family in _ORDERINGS:
        message = f"Floating point exception: {node.target} compared NaN. Check its operands."
        checker.require(~had_nan, 0, message)
    has_nan = _any(torch.isnan, result)
    if has_nan is None or any(isinstance(a, float) and not math.isfinite(a) for a in node.args):
        return
    had_infinity, has_infinity = _any(torch.isinf, operands), _any(torch.isinf, result)
    assert had_infinity is not None and has_infinity is not None
    checker.require(
        had_nan | ~(has_nan | (has_infinity & ~had_infinity)),
        0,
        f"Floating point exception: {node.target} made NaN or infinity. Check its operands for "
        "a zero divisor, a negative root or logarithm, an overflow, or an infinity.",
    )


def add_checks(program: Program, floats: bool) -> tuple[Program, tuple[Check, ...]]:
    checker = _Checker()

    def rule_for(node: fx.Node) -> Rule | None:
        return _RULES.get(getattr(node.target, "overloadpacket", None))

    def apply(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        checker.source = note(node).source
        if rule := rule_for(node):
            arguments = bind_arguments(node.target, args, kwargs)
            replaced = arguments | rule(checker, arguments)
            args = tuple(replaced.values())[: len(args)]
        result = call(node, args, kwargs)
        if floats and not is_view(node):
            _check_floats(checker, node, (args, kwargs), result)
        return result

    if not floats and not any(map(rule_for, program.graph.nodes)):
        return program, ()
    graph = retrace(program.graph, apply, extra=lambda: checker.results)
    return replace(program, graph=graph), tuple(checker.checks)


def hoist_checks(program: Program) -> tuple[Program, Graph]:
    """Split off the checks that can run on a whole call's data before anything changes.

    Those are the checks of labels, token ids and positions. Any that remain make the runtime
    keep a copy of the state during each call, to go back to.
    """
    graph = program.graph
    changing = {RANDOM, *graph.outputs, *(Key("state", name) for name in program.trainable)}
    unknown = {node for key, node in graph.inputs.items() if key in changing}
    from_data = descendants(node for key, node in graph.inputs.items() if key.kind == "input")

    def is_cheap(node: fx.Node) -> bool:
        if node.op == "placeholder":
            return node not in unknown
        if getattr(node.target, "namespace", "aten") != "aten":
            return False
        floats = any(t.is_floating_point() for t in tensors_in(value(node)))
        return is_view(node) or not (floats and node in from_data)

    early = {
        key: node
        for key, node in graph.outputs.items()
        if key.kind == "check" and all(map(is_cheap, ancestors([node])))
    }
    rest = {key: node for key, node in graph.outputs.items() if key not in early}
    return replace(program, graph=graph.extract(rest)), graph.extract(early)
