"""What needs Poplar itself. Each raises an error that names the way round."""

from collections.abc import Callable
from typing import Any, NoReturn

from popart._errors import popart_exception
from tremula.sdk.popart_names import ENTRIES

__all__ = [
    "OpDefinition",
    "closePoplarDebugInfo",
    "getSupportedOperationsDefinition",
    "initializePoplarDebugInfo",
]


def way_round(name: str) -> str:
    note = next(row.note for row in ENTRIES if row.name.endswith(f".{name}"))
    return f"{name} is not available. {note}"


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise popart_exception(way_round(name))

    return refuse


OpDefinition = _refusal("OpDefinition")
closePoplarDebugInfo = _refusal("closePoplarDebugInfo")
getSupportedOperationsDefinition = _refusal("getSupportedOperationsDefinition")
initializePoplarDebugInfo = _refusal("initializePoplarDebugInfo")
