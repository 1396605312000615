"""Where libraries built on the SDK look for ``PoplarExecutor``."""

from poptorch._executor.executor import PoplarExecutor

__all__ = ["PoplarExecutor"]
