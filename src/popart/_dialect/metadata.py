from typing import Any


def variable_settings(model: Any) -> dict[str, Any]:
    return {}


def broadcast_inputs(model: Any) -> set[str]:
    return set()
