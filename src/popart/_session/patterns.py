"""The SDK cannot build some operators, or their gradients, without certain patterns."""

from collections.abc import Collection

from popart._errors import popart_exception
from popart._patterns import Patterns
from popart._session.anchors import leading_to
from tremula.onnx import Graph

_OF_OPERATORS = {"Cosh": "CoshOp", "ConvTranspose": "ConvTranspose"}
_OF_GRADIENTS = {
    "Atan2": ("Atan2Arg0GradOp", "Atan2Arg1GradOp"),
    "ConvTranspose": (None, "ConvFlipWeightsGradOp"),
    "Sub": (None, "SubtractArg1GradOp"),
    **{name: (f"{name}GradOp",) for name in ("Cos", "Exp", "Expm1", "Log1p", "Reciprocal", "Sqrt")},
}
"""For each input in turn."""


def check_patterns(
    patterns: Patterns, graph: Graph, loss: str | None, weights: Collection[str]
) -> None:
    wanted = set() if loss is None else leading_to(graph, loss)
    trained = {graph.named[name] for name in weights}
    for step in graph.steps:
        kind = step.node.op_type
        needed = [_OF_OPERATORS.get(kind)]
        if kind != "Detach" and trained.intersection(step.operands()):
            trained.update(step.outputs)
            if wanted.intersection(step.outputs):
                pairs = zip(_OF_GRADIENTS.get(kind, ()), step.inputs, strict=False)
                needed += (name for name, value in pairs if value in trained)
        for name in needed:
            if name and not patterns.isPatternEnabled(name):
                raise popart_exception(
                    f"The session's Patterns lack one that {step.node} needs: enable it. "
                    f"This op should have been removed by pattern {name}"
                )
