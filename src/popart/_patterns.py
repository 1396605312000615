"""Patterns: the SDK's graph rewrites. The engine chooses its own, so they change no result."""

from collections.abc import Iterable
from typing import Self

from popart._enums import PatternsLevel
from popart._errors import popart_exception

__all__ = ["Patterns"]

_MANDATORY = """AbsGradOp AdamDecompose AdaptiveDecompose AllReduceToIdentity Atan2Arg0GradOp
    Atan2Arg1GradOp ConvDataGrad ConvFlipWeightsGradOp ConvTranspose CosGradOp CoshOp DivArg0GradOp
    DivArg1GradOp ExpGradOp Expm1GradOp FmodArg0GradOp Log1pGradOp LogGradOp LoopScanOut
    MatMulLhsGradOp MatMulOp MatMulRhsGradOp MulArgGradOp PowArg0GradOp PowArg1GradOp
    RandomNormalLikeOpPattern RandomUniformLikeOpPattern ReciprocalGradOp SGD0Decompose
    SGD1Decompose SGD2Decompose ScanToLoop SinGradOp SqrtGradOp SubtractArg1GradOp
    ZerosLikeOpPattern"""
_USUAL = """ConvFlipWeightsDoubleFlip DecomposeBinaryConstScalar ExpandCast InPlace InitAccumulate
    LambSerialisedWeight NegativeOneScale NlllWithSoftmaxGradDirect OpToIdentity PackedDataBlock
    PadSum PostNRepl PreUniRepl RemoveUnnecessaryLossGradCast SoftmaxGradDirect SplitGradOpToConcat
    SplitOp SumToAdd TransposeToIdentityOrReshapePattern UpsampleToResize ViewSimplifyPattern"""
_RARE = """ContiguateIpuCopyIndices LSTMOp Slice2SliceSubsample SplitGather TiedGather
    TiedGatherAccumulate UpdateInplacePrioritiesForIpu"""
_LEVELS = {
    PatternsLevel.NoPatterns: "",
    PatternsLevel.Minimal: _MANDATORY,
    PatternsLevel.Default: f"{_MANDATORY} {_USUAL}",
    PatternsLevel.All: f"{_MANDATORY} {_USUAL} {_RARE}",
}
NAMES = frozenset(_LEVELS[PatternsLevel.All].split())


def _known(name: str) -> str:
    if name not in NAMES:
        close = [known for known in NAMES if known.lower() == str(name).lower()]
        advice = f", did you mean {close[0]}?" if close else ""
        raise popart_exception(f"Unknown pattern {name}{advice}")
    return name


def _switch(name: str) -> property:
    def write(patterns: "Patterns", enabled: bool) -> None:
        patterns.enablePattern(name, enabled)

    return property(lambda patterns: patterns.isPatternEnabled(name), write)


class Patterns:
    """``Patterns()``, ``Patterns(level)`` or ``Patterns(names)``."""

    __slots__ = ("_enabled",)

    PreUniRepl = _switch("PreUniRepl")
    PostNRepl = _switch("PostNRepl")
    SoftMaxGradDirect = _switch("SoftmaxGradDirect")
    NlllWithSoftMaxGradDirect = _switch("NlllWithSoftmaxGradDirect")
    OpToIdentity = _switch("OpToIdentity")
    SubtractArg1GradOp = _switch("SubtractArg1GradOp")
    MulArgGradOp = _switch("MulArgGradOp")
    MatMulOp = _switch("MatMulOp")
    MatMulLhsGradOp = _switch("MatMulLhsGradOp")
    MatMulRhsGradOp = _switch("MatMulRhsGradOp")
    InPlace = _switch("InPlace")

    def __init__(
        self,
        level: PatternsLevel | Iterable[str] = PatternsLevel.Default,
        *,
        patterns: Iterable[str] | None = None,
    ) -> None:
        chosen = level if patterns is None else patterns
        names = _LEVELS[chosen].split() if isinstance(chosen, PatternsLevel) else chosen
        self._enabled = set(map(_known, names))

    def isPatternEnabled(self, name: str) -> bool:
        return _known(name) in self._enabled

    def enablePattern(self, name: str, enabled: bool) -> Self:
        if enabled:
            self._enabled.add(_known(name))
        elif name in _MANDATORY.split():
            raise popart_exception(f"Pattern '{name}' is mandatory and cannot be disabled")
        else:
            self._enabled.discard(_known(name))
        return self

    def enableRuntimeAsserts(self, enabled: bool) -> Self:
        """The SDK can check that its mandatory patterns are on. No model needs them here."""
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patterns) and self._enabled == other._enabled

    def __repr__(self) -> str:
        return " ".join(sorted(self._enabled))
