"""PyTorch's restricted unpickler, which ``torch.load`` uses by default."""

import functools
from typing import Any

import torch
from torch._weights_only_unpickler import Unpickler


@functools.cache
def fill_allowed_dictionaries() -> None:
    """It fills the lists that ``add_safe_globals`` has named, but refuses such dictionaries."""
    check = getattr(Unpickler, "_check_set_item_target", None)
    if check is None:
        return

    def check_unless_allowed(unpickler: Any, opcode: str) -> None:
        kind = type(unpickler.stack[-1])
        if not (issubclass(kind, dict) and kind in torch.serialization.get_safe_globals()):
            check(unpickler, opcode)

    Unpickler._check_set_item_target = check_unless_allowed  # type: ignore[assignment,method-assign]
