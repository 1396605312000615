"""Accepts what the SDK's PyTorch 2.0 did, and later versions refuse."""

from typing import Any


def allow_data_source(samplers: Any) -> None:
    """A sampler may call ``super().__init__(data_source)``, which never did anything."""

    def __init__(self: Any, data_source: Any = None) -> None:
        pass

    samplers.Sampler.__init__ = __init__
