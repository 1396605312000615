"""IEEE 754's exceptions: invalid operation, division by zero, and overflow.

Looking at every result would cost more than the model does, and would part the operators that
kernels join. So we look at the operators that can make NaN or infinity of ordinary numbers. Sums
and products can only overflow, which shows in the model's outputs or in its gradients.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import family_of, tensors_in
from tremula.program import LOSS, Program
from tremula.transforms.checks.checker import Checker

aten = torch.ops.aten
_ORDERINGS = {aten.lt, aten.le, aten.gt, aten.ge}
_DIVISIONS = {aten.div, aten.floor_divide, aten.remainder, aten.fmod}
_PARTIAL = {
    *(aten.reciprocal, aten.sqrt, aten.rsqrt, aten.addcdiv, aten.logit, aten.xlogy),
    *(aten.log, aten.log2, aten.log10, aten.log1p, aten.lgamma, aten.digamma, aten.erfinv),
    *(aten.exp, aten.exp2, aten.expm1, aten.sinh, aten.cosh),
    *(aten.asin, aten.acos, aten.acosh, aten.atanh),
}


def _may_fail(node: fx.Node) -> bool:
    family = family_of(node)
    if family in _DIVISIONS:
        return isinstance(node.args[1], fx.Node) or bool(node.args[1] == 0)
    if family is aten.pow:
        power = node.args[1]
        return not (isinstance(power, int | float) and power >= 0 and float(power).is_integer())
    return family in _PARTIAL


def _peak(values: Any) -> Tensor | None:
    """The largest magnitude, which is NaN if any element is."""
    floats = (x for x in tensors_in(values) if x.is_floating_point() and x.numel())
    peaks = [x.detach().abs().amax() for x in floats]
    return functools.reduce(torch.maximum, peaks) if peaks else None


class FloatChecks:
    """Visit each node as it is retraced."""

    def __init__(self, program: Program, checker: Checker) -> None:
        graph, self._checker = program.graph, checker
        ours = {*program.trainable, *program.written}
        self._unseen = {
            node
            for key, node in graph.inputs.items()
            if key.kind != "state" or key.name not in ours
        }
        outputs = (n for key, n in graph.outputs.items() if key == LOSS or key.kind == "output")
        self._outputs = set(outputs)
        self._given: Tensor | None = None
        """The peak of what the model has been given. A mask of -inf is no exception."""

    def visit(self, node: fx.Node, operands: Any, result: Any) -> None:
        literals = [x for x in node.args if isinstance(x, float) and not math.isfinite(x)]
        self._admit(node, operands, literals)
        if family_of(node) in _ORDERINGS:
            if (peak := _peak(operands)) is not None:
                message = f"Floating point exception: {node.target} compared NaN. Check its data."
                self._checker.require(~peak.isnan(), 0, message)
        elif _may_fail(node) and not literals:
            self._require_no_worse(
                result,
                _peak(operands),
                f"{node.target} made NaN or infinity. Check its operands for a zero divisor, a "
                "negative root or logarithm, an overflow, or an infinity.",
            )
        parts = [(user, result[user.args[1]]) for user in node.users if _has_parts(result)]
        for output, x in [(node, result), *parts]:
            if output in self._outputs:
                message = (
                    "this output is NaN or infinite, though the model's data is not. Look for an "
                    "overflow on the way to it, or for arithmetic on an infinity."
                )
                self._require_no_worse(x, self._given, message)

    def _admit(self, node: fx.Node, operands: Any, literals: list[float]) -> None:
        given = [self._given, *(torch.full((), x) for x in literals)]
        sources: list[fx.Node] = []
        fx.map_arg((node.args, node.kwargs), sources.append)
        for source, x in zip(sources, tensors_in(operands), strict=True):
            if source in self._unseen:
                self._unseen.remove(source)
                given.append(x)
        if len(given) > 1:
            self._given = _peak(given)

    def _require_no_worse(self, result: Any, before: Tensor | None, message: str) -> None:
        if (after := _peak(result)) is not None:
            good = after < math.inf
            if before is not None:
                good = good | (after <= before) | before.isnan()
            self._checker.require(good, 0, f"Floating point exception: {message}")


def _has_parts(result: Any) -> bool:
    return isinstance(result, list | tuple)
