"""PopART: build, run and train ONNX models.

Only the enumerations and the exception types load on import, since PopTorch programs want no
more. Everything else loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from popart._enums import *
from popart._errors import *

if TYPE_CHECKING:
    from popart._builder import *
    from popart._data_flow import *
    from popart._devices import *
    from popart._locations import *
    from popart._logging import *
    from popart._names import *
    from popart._optimizers import *
    from popart._options import *
    from popart._patterns import *
    from popart._poplar_only import *
    from popart._step_io import *
    from popart._tensor_info import *
    from popart._variables import *
    from popart._version import *
    from popart.session import *

_MODULES = (  # The lightest come first.
    *("_enums", "_errors", "_names", "_version", "_logging", "_patterns", "_data_flow"),
    *("_devices", "_optimizers", "_variables", "_locations", "_options", "_tensor_info"),
    *("_step_io", "_poplar_only", "session", "_builder"),
)


def _exports(module: str) -> dict[str, Any]:
    loaded = importlib.import_module(f"{__name__}.{module}")
    return {name: getattr(loaded, name) for name in loaded.__all__}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted(name for module in _MODULES for name in _exports(module))
    if name == "session":
        return importlib.import_module(f"{__name__}.{name}")
    for module in () if name.startswith("_") else _MODULES:
        if name in (exports := _exports(module)):
            globals().update(exports)
            return exports[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
