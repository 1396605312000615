"""Named spans of time. They appear in ``torch.profiler``'s traces, in place of PopVision's."""

import contextlib
from typing import Any, TypeVar

from torch.profiler import record_function

__all__ = ["Channel"]

Instrumented = TypeVar("Instrumented")


class Channel:
    """Labels spans as ``<channel>.<name>``."""

    def __init__(self, name: str) -> None:
        self._name = name

    def tracepoint(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """A context that is one span."""
        return record_function(f"{self._name}.{name}")

    def instrument(self, obj: Instrumented, *methods: str) -> Instrumented:
        """Make each call of these methods of ``obj`` a span. Returns ``obj``."""
        for name in methods:
            setattr(obj, name, _Traced(self, name, getattr(obj, name)))
        return obj


class _Traced:
    """Not a closure, so that an instrumented data set can still be sent to a worker."""

    def __init__(self, channel: Channel, name: str, method: Any) -> None:
        self._channel, self._name, self.__wrapped__ = channel, name, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._channel.tracepoint(self._name):
            return self.__wrapped__(*args, **kwargs)
