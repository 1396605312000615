"""A front end's hold on virtual IPUs, and the executables that are attached to them."""

import contextlib
import gc
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from tremula.runtime import pool

if TYPE_CHECKING:
    import torch

    from tremula.runtime.executable import Executable


class Claim:
    """A ``simulated`` claim takes nothing from the pool, and runs on the CPU."""

    def __init__(self, ipus: int, simulated: bool) -> None:
        self._ipus, self._simulated = ipus, simulated
        self._lease: pool.Lease | None = None
        self._attached: weakref.WeakSet[Executable] = weakref.WeakSet()
        self.held = False

    @property
    def id(self) -> int:
        """The pool's device that is held, or else 0."""
        return self._lease.id if self._lease else 0

    def acquire(
        self,
        device_id: int | None,
        timeout: float,
        waiting: Callable[[pool.BusyError], object] = lambda busy: None,
    ) -> None:
        """Raises BusyError after ``timeout`` seconds. ``waiting`` hears when a wait begins."""
        if not self.held and not self._simulated:
            with contextlib.suppress(pool.BusyError):
                self._lease = pool.acquire(self._ipus, device_id=device_id)
            if self._lease is None:
                gc.collect()  # A model that was dropped may live on in a cycle of references.
                self._lease = pool.acquire(
                    self._ipus, device_id=device_id, timeout=timeout, waiting=waiting
                )
        self.held = True

    def attach(self, executable: "Executable") -> None:
        if executable not in self._attached:
            executable.attach(self.devices(executable.ipus))
            self._attached.add(executable)

    def detach(self) -> None:
        """Move the executables' state to the host, and give the IPUs back."""
        while self._attached:
            self._attached.pop().detach()
        self.release()

    def release(self) -> None:
        """Give the IPUs back, for executables that are being dropped."""
        self._attached.clear()
        if self._lease is not None:
            self._lease.release()
        self._lease, self.held = None, False

    def devices(self, count: int) -> "list[torch.device]":
        """The real devices that ``count`` IPUs have, or would have."""
        import torch

        if self._lease is not None:
            return list(self._lease.devices[:count])
        real = (torch.device("cpu"),) if self._simulated else pool.real_devices()
        return [real[index % len(real)] for index in range(count)]
