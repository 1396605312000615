"""What only a front end knows about a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Hint:
    """A setting that was given, but tunes IPU hardware only."""

    name: str
    value: object = ""
    note: str = ""


@dataclass(frozen=True)
class Subject:
    name: str
    hints: Sequence[Hint] = ()
    engine_options: Mapping[str, object] = field(default_factory=dict)
    """Poplar's, as the program set them. The environment's are added to these."""
