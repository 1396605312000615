"""Holds Ctrl-C back until the weights are whole."""

import signal
import threading
from types import FrameType
from typing import Any


class DeferredInterrupt:
    """Inside ``with``, an interrupt waits for ``deliver`` or the end. A second one does not."""

    def __init__(self) -> None:
        self._pending = False
        self._handler: Any = None

    def __enter__(self) -> "DeferredInterrupt":
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            self.deliver()

    def deliver(self) -> None:
        if self._pending:
            self._pending = False
            self._handler(signal.SIGINT, None)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._pending:
            self.deliver()
        else:
            self._pending = True
