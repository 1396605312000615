"""What needs Poplar itself. Each raises an error that names the way round."""

from collections.abc import Callable
from typing import Any, NoReturn

from popart._errors import popart_exception
from tremula.sdk.popart_names import ENTRIES

__all__ = ["closePoplarDebugInfo", "initializePoplarDebugInfo"]


def way_round(name: str) -> str:
    note = next(row.note for row in ENTRIES if row.name.endswith(f".{name}"))
    return f"{name} is not available. {note}"


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise popart_exception(way_round(name))

    return refuse


closePoplarDebugInfo = _refusal("closePoplarDebugInfo")
initializePoplarDebugInfo = _refusal("initializePoplarDebugInfo")
