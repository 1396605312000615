"""Pure update rules. Each is a module with the functions that ``UpdateRule`` lists."""

from typing import Any

from tremula import plan
from tremula.optim import adam, adaptive, gradients, pytorch, sgd
from tremula.optim.common import UpdateRule

_RULES: dict[type, Any] = {
    plan.SGD: sgd,
    plan.Adam: adam,
    plan.Adaptive: adaptive,
    plan.PyTorch: pytorch,
    plan.Gradients: gradients,
}


def implementation(rule: plan.Rule) -> UpdateRule:
    return _RULES[type(rule)]
