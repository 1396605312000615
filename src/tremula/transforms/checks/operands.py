"""What each operator requires of its operands' values."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.capture.ctc import CTC_LOSS
from tremula.graph import tensors_in
from tremula.transforms.checks.checker import Checker
from tremula.transforms.indexing import lone_mask, masked_rows

aten = torch.ops.aten
Rule = Callable[[Checker, dict[str, Any]], dict[str, Any]]
"""Returns the arguments to replace."""


def _labels(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    classes = a["self"].shape[1] if a["self"].dim() > 1 else a["self"].numel()
    message = (
        f"Label {{value}} is out of range: the model has {classes} classes, numbered from 0. "
        "Correct the label, or skip it with the loss's ignore_index."
    )
    return {"target": checker.within(a["target"], 0, classes, message, a.get("ignore_index"))}


def _multilabel(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    classes = a["self"].shape[-1] if a["self"].dim() else 1
    message = (
        f"Label {{value}} is out of range: the model has {classes} classes, numbered from 0. "
        "Correct the label, or end the list of labels with -1."
    )
    return {"target": checker.within(a["target"], -1, classes, message)}


def _ctc(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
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


def _embedding(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    rows = a["weight"].shape[0]
    message = (
        f"Index {{value}} is out of range for an embedding of {rows} rows. "
        "Correct the index, or raise num_embeddings."
    )
    return {"indices": checker.within(a["indices"], 0, rows, message)}


def _offsets(checker: Checker, offsets: Tensor, size: int, message: str) -> Tensor:
    """Where each segment starts, along the last axis."""
    good = (offsets >= F.pad(offsets, (1, 0))[..., :-1]) & (offsets <= size)
    checker.require(good, offsets, message)
    return offsets.clamp(0, size).cummax(-1).values


def _bags(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    count, offsets = len(a["indices"]), a["offsets"]
    message = (
        f"The offsets of an embedding bag must rise from 0 to at most {count}, the number of "
        "indices, but one is {value}."
    )
    checker.require(offsets[:1] == 0, offsets[:1], message)
    offsets = _offsets(checker, offsets * (torch.arange(len(offsets)) > 0), count, message)
    return _embedding(checker, a) | {"offsets": offsets}


def _lengths(checker: Checker, lengths: Tensor, total: int, noun: str) -> Tensor:
    """The sizes of the parts of ``total``, along the last axis."""
    sums = lengths.sum(-1, keepdim=True)
    checker.require(lengths >= 0, lengths, f"The {noun} cannot be negative, but one is {{value}}.")
    checker.require(sums == total, sums, f"The {noun} must add up to {total}, not {{value}}.")
    good = (lengths >= 0).all(-1, keepdim=True) & (sums == total)
    all_in_first = (torch.arange(lengths.shape[-1]) == 0) * total
    return torch.where(good, lengths, all_in_first.to(lengths.dtype))


def _repeats(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    if "self" in a or a["output_size"] is None:
        return {}
    noun = "repeats of repeat_interleave"
    return {"repeats": _lengths(checker, a["repeats"], a["output_size"], noun)}


def _segments(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    size, lengths = a["data"].shape[a["axis"]], a["lengths"]
    if a["offsets"] is not None:
        message = f"The offsets of segments must rise from 0 to {size}, but one is {{value}}."
        return {"offsets": _offsets(checker, a["offsets"], size, message)}
    if not a["unsafe"]:
        return {"lengths": _lengths(checker, lengths, size, "lengths of segments")}
    message = f"Segments must lie in 0 to {size}, but their lengths reach {{value}}."
    ends = _offsets(checker, lengths.cumsum(-1, dtype=lengths.dtype), size, message)
    return {"lengths": ends - F.pad(ends, (1, 0))[..., :-1]}


def _sorter(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    sorter = a["sorter"]
    return {} if sorter is None else {"sorter": checker.index(sorter, sorter.shape[-1])}


def _pivots(name: str, factors: str, signed: bool = False) -> Rule:
    def rule(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
        if not a.get("unpack_pivots", True):
            return {}
        pivots, rows = a[name], a[factors].shape[-2]
        message = f"Pivot {{value}} is out of range: the rows are numbered from 1 to {rows}."
        safe = checker.within(pivots.abs() if signed else pivots, 1, rows + 1, message)
        return {name: torch.where(safe == -pivots, pivots, safe) if signed else safe}

    return rule


def _finite_matrix(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    name, matrix = next(iter(a.items()))
    message = "A matrix that holds NaN or infinity cannot be decomposed. Check its data."
    checker.require(matrix.isfinite(), 0, message)
    return {name: torch.where(matrix.isfinite(), matrix, 0)}


def _renormalised_rows(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    return _embedding(checker, a | {"weight": a["self"]})


def _along_dim(negative: bool = False) -> Rule:
    def rule(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
        size = a["self"].shape[a["dim"]] if a["self"].dim() else 1
        return {"index": checker.index(a["index"], size, negative)}

    return rule


def _elements(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    """Given a broadcast index, PyTorch's CPU kernels take all rows to be as long as its own."""
    index, axis = _along_dim()(checker, a)["index"], a["dim"] % max(a["self"].dim(), 1)
    rows = {x.shape[:axis] + x.shape[axis + 1 :] for x in tensors_in(a)}
    return {"index": index if len(rows) == 1 else index.contiguous()}


def _flat(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    return {"index": checker.index(a["index"], a["self"].numel(), negative=True)}


def _subscripts(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    axis, indices = 0, []
    for index in a["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            index = checker.index(index, a["self"].shape[axis], negative=True)
        indices.append(index)
        axis += index.dim() if is_mask else 1
    return {"indices": indices}


def _assignment(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    if (axis := lone_mask(a["indices"])) is not None:
        mask = a["indices"][axis]
        if (count := masked_rows(a["self"], mask, a["values"]).shape[axis]) != 1:
            message = f"A mask selects {{value}} elements, but {count} values are assigned to them."
            checker.require(mask.sum() == count, mask.sum(), message)
    return _subscripts(checker, a)


def _masked_scatter(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    count = a["source"].numel()
    wanted = torch.broadcast_tensors(a["mask"], a["self"])[0].sum()
    message = f"The mask of masked_scatter selects {{value}} elements, but the source has {count}."
    checker.require(wanted <= count, wanted, message)
    return {"mask": a["mask"] & (wanted <= count)}


def _unpool(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    return {"indices": checker.index(a["indices"], torch.Size(a["output_size"]).numel())}


def _division(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
    divisor = a["other"]
    if not isinstance(divisor, Tensor) or a.get("rounding_mode", "floor") is None:
        return {}
    if torch.result_type(a["self"], divisor).is_floating_point:
        return {}
    checker.require(divisor != 0, 0, "Integer division by zero. Check the divisor's data.")
    return {"other": torch.where(divisor == 0, 1, divisor)}


def _probabilities(checker: Checker, a: dict[str, Any]) -> dict[str, Any]:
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


RULES: dict[Any, Rule] = {
    **dict.fromkeys(
        (aten.nll_loss_forward, aten.nll_loss2d_forward, aten.multi_margin_loss), _labels
    ),
    aten.multilabel_margin_loss_forward: _multilabel,
    CTC_LOSS: _ctc,
    aten.embedding: _embedding,
    aten.embedding_renorm: _renormalised_rows,
    **dict.fromkeys((aten._embedding_bag, aten._embedding_bag_forward_only), _bags),
    aten.repeat_interleave: _repeats,
    aten.segment_reduce: _segments,
    aten.searchsorted: _sorter,
    aten.lu_unpack: _pivots("LU_pivots", "LU_data"),
    aten.linalg_lu_solve: _pivots("pivots", "LU"),
    aten.linalg_ldl_solve: _pivots("pivots", "LD", signed=True),
    **dict.fromkeys((aten._linalg_svd, aten.linalg_eig, aten._linalg_eigvals), _finite_matrix),
    **dict.fromkeys((aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce), _elements),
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
