"""One row of the table of SDK names."""

import enum
from dataclasses import dataclass


class Effect(enum.Enum):
    SEMANTIC = "semantic"
    """Changes results, memory or placement, and works."""
    HINT = "hint"
    """Tunes IPU hardware only: validated and recorded, with no effect."""
    IMPOSSIBLE = "impossible"
    """Needs Poplar itself: raises an error that names the way round."""


@dataclass(frozen=True)
class Entry:
    name: str
    effect: Effect
    note: str = ""
    """How it differs from the SDK or, for an impossible name, the way round."""
