"""Where libraries built on the SDK look for ``ArgsParser``."""

from poptorch._executor.arguments import ArgsParser

__all__ = ["ArgsParser"]
