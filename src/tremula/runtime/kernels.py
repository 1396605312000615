"""The old name of ``BackendSwitch``, for callers that watch ``compiled`` and not ``edition``."""

from tremula.runtime.backend_switch import BackendSwitch


class Kernels(BackendSwitch):
    @property
    def compiled(self) -> int:  # type: ignore[override]
        return self.edition if super().compiled else 0
