"""The prefixes by which programs name gradients and the optimiser's tensors."""

from collections.abc import Callable

from tremula.sdk.state_names import ACCUMULATOR, GRADIENT, STATE, STEP, UPDATED

RESTORED = "Restored___"
LOSS_SCALING = "lossScaling_"


def _prefix(text: str) -> Callable[[], str]:
    return lambda: text


def _default_and_specific(stem: str) -> tuple[Callable[[], str], Callable[[], str]]:
    return _prefix(f"{stem}___default___"), _prefix(f"{stem}___specific___")


reservedGradientPrefix = _prefix(GRADIENT)
reservedUpdatedVarPrefix = _prefix(UPDATED)
reservedAccumPrefix = _prefix(ACCUMULATOR)
reservedAcclPrefix, reservedAccl1Prefix, reservedAccl2Prefix, reservedAccl3Prefix = map(
    _prefix, STATE
)
reservedStepPrefix = _prefix(STEP)
reservedAcclToReducePrefix = _prefix("AcclIntoReduce___")
reservedAcclToUpdatePrefix = _prefix("AcclIntoUpdate___")
reservedAcclFinalOutPrefix = _prefix("AcclOutOfAcclUpdate___")
reservedFinalReducedGradPrefix = _prefix("FinalReducedGradient___")
reservedAdamUpdaterPrefix = _prefix("AdamUpdater___")
reservedLambR1SqPrefix = _prefix("LambR1Sq___")
reservedLambR2SqPrefix = _prefix("LambR2Sq___")
reservedStashedPrefix = _prefix("Stashed___")
reservedRestoredPrefix = _prefix(RESTORED)
reservedLossScalingPrefix = _prefix(LOSS_SCALING)
reservedRandomSeedPrefix = _prefix("randomSeed___")
reservedSeedModifierPrefix = _prefix("randomSeedModifier___")
reservedRemoteArgPrefix = _prefix("RemoteArg___")
reservedAutomaticLossScalePrefix = _prefix("AutomaticLossScaleProxy___")

reservedDefaultWeightDecayScaleFactor0Prefix, reservedSpecificWeightDecayScaleFactor0Prefix = (
    _default_and_specific("weightDecayScaleFactor0")
)
reservedDefaultScaledLearningRate0Prefix, reservedSpecificScaledLearningRate0Prefix = (
    _default_and_specific("scaledLearningRate0")
)
reservedDefaultScaledWeightDecay1Prefix, reservedSpecificScaledWeightDecay1Prefix = (
    _default_and_specific("scaledWeightDecay1")
)
reservedDefaultScaledLearningRate1Prefix, reservedSpecificScaledLearningRate1Prefix = (
    _default_and_specific("scaledLearningRate1")
)
reservedDefaultDampeningScaleFactor1Prefix, reservedSpecificDampeningScaleFactor1Prefix = (
    _default_and_specific("dampeningScaleFactor1")
)
reservedDefaultScaledMomentum1Prefix, reservedSpecificScaledMomentum1Prefix = _default_and_specific(
    "scaledMomentum1"
)
reservedDefaultLearningRatePrefix, reservedSpecificLearningRatePrefix = _default_and_specific(
    "learningRate"
)
reservedDefaultWeightDecayPrefix, reservedSpecificWeightDecayPrefix = _default_and_specific(
    "weightDecay"
)
reservedDefaultLossScalingPrefix, reservedSpecificLossScalingPrefix = _default_and_specific(
    "lossScaling"
)
reservedDefaultMaxWeightNormPrefix, reservedSpecificMaxWeightNormPrefix = _default_and_specific(
    "maxWeightNorm"
)
reservedDefaultAdamBeta1Prefix, reservedSpecificAdamBeta1Prefix = _default_and_specific("adamBeta1")
reservedDefaultAdamBeta2Prefix, reservedSpecificAdamBeta2Prefix = _default_and_specific("adamBeta2")
reservedDefaultAdamEpsPrefix, reservedSpecificAdamEpsPrefix = _default_and_specific("adamEps")
reservedDefaultStepPrefix, reservedSpecificStepPrefix = _default_and_specific("step")

__all__ = [name for name in dir() if name.startswith("reserved")]
