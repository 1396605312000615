"""The engine's errors. Front ends translate them to the SDK's types."""

import importlib.util
import os
import sys
import sysconfig
from types import FrameType

_PACKAGES = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_TORCH = getattr(importlib.util.find_spec("torch"), "submodule_search_locations", None)
_LIBRARY_FOLDERS = (
    *(
        os.path.join(_PACKAGES, name, "")
        for name in ("tremula", "poptorch", "popart", "popdist", "popxl")
    ),
    *(os.path.join(folder, "") for folder in _TORCH or ()),
    os.path.join(sysconfig.get_path("stdlib"), "contextlib.py"),
    "<frozen ",
)


def user_source(frame: FrameType | None = None) -> str | None:
    """``file:line`` of the innermost frame that is not ours, PyTorch's or popxl_addons'."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARY_FOLDERS) and f"{os.sep}popxl_addons{os.sep}" not in file:
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return None


class TremulaError(Exception):
    """A message that names the cause and the fix, and the user's line where it is known."""

    def __init__(self, message: str, source: str | None = None) -> None:
        super().__init__(message, source)
        self.message = message
        self.source = source

    def __str__(self) -> str:
        return self.message + describe_source(self.source)


def describe_source(source: str | None) -> str:
    """A ``file:line`` and the code on it, laid out as in a traceback; empty for None."""
    import linecache

    if source is None:
        return ""
    file, _, line = source.rpartition(":")
    if not line.isdigit():
        return f"\n  In {source}"
    linecache.checkcache(file)  # It may have been edited since an earlier error.
    code = linecache.getline(file, int(line)).strip()
    return f'\n  File "{file}", line {line}' + (f"\n    {code}" if code else "")


class CaptureError(TremulaError):
    """The model does something that a static graph cannot express."""


class ShapeError(CaptureError):
    """The shape of an operator's result depends on the values of its operands."""


class LossError(CaptureError):
    """A training graph does not have exactly one loss."""

    def __init__(self, message: str, source: str | None = None, found: int = 0) -> None:
        super().__init__(message, source)
        self.found = found


class PlanError(TremulaError):
    """The options are invalid, or do not suit the model."""


class InputError(TremulaError):
    """A call's data is invalid. The state is as it was before the call."""


class DeviceError(TremulaError):
    """Devices cannot be acquired, or another process has failed."""
