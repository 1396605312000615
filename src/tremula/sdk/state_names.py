"""The prefixes by which the SDK names a weight's gradient and its optimiser's tensors."""

from tremula import plan

GRADIENT = "Gradient___"
UPDATED = "UpdatedVar___"
ACCUMULATOR = "Accum___"
STEP = "Step___"
STATE = ("Accl___", "Accl1___", "Accl2___", "Accl3___")


def state_prefixes(rule: plan.Rule) -> dict[str, str]:
    """For each kind of state that the rule may keep."""
    accl, accl1, accl2, accl3 = STATE
    if isinstance(rule, plan.SGD):
        return {"velocity": accl if rule.combined else accl1}
    if isinstance(rule, plan.Adam):
        return {"mean": accl1, "square": accl2}
    return {"square": accl1, "average": accl2, "velocity": accl3}
