"""Tremula: ``compile`` for PyTorch's training loops, and the engine under ``poptorch``, ``popart``,
``popdist`` and ``poprun``.

Only the names that the manual documents are public; the rest changes between releases. Importing
this package does not import PyTorch.
"""

from typing import TYPE_CHECKING, Any

from tremula.errors import CaptureError

if TYPE_CHECKING:
    from tremula._compile import EagerWarning, compile

__all__ = ["CaptureError", "EagerWarning", "compile"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tremula' has no attribute {name!r}")
    import tremula._compile

    return getattr(tremula._compile, name)
