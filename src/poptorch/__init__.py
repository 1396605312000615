"""PopTorch's API, running on Tremula."""

from poptorch import _impl as _impl
from poptorch import _poplar_executor as _poplar_executor
from poptorch import enums, ops, optim, options, poptorch_core, profiling, testing
from poptorch._args_parser import ICustomArgParser, registerCustomArgParser
from poptorch._blocks import module_repr
from poptorch._blocks import print_module as print  # noqa: F401
from poptorch._data import AsynchronousDataAccessor, DataLoader
from poptorch._errors import Error, RecoverableError, UnrecoverableError
from poptorch._errors import create_error as createPoptorchError
from poptorch._errors import impossible as _impossible
from poptorch._executor.arguments import registerGeometricCustomArgParsers
from poptorch._executor.devices import ipuHardwareIsAvailable, ipuHardwareVersion
from poptorch._executor.executor import PoplarExecutor
from poptorch._executor.wrappers import inferenceModel, load, trainingModel
from poptorch._hooks import registerPostCompileHook, registerPreCompileHook
from poptorch._logging import logger, setLogLevel
from poptorch.enums import *  # noqa: F403
from poptorch.ops import *  # noqa: F403
from poptorch.options import *  # noqa: F403

__version__ = "3.4.0"
"""The release of the SDK whose API this is. Tremula's own is ``tremula.__version__``."""

accessAttributes = _impossible("accessAttributes")
getIpuTensorId = _impossible("getIpuTensorId")
importPoptorchMetadataFromFile = _impossible("importPoptorchMetadataFromFile")
poptorchAtExit = _impossible("poptorchAtExit")

__all__ = [
    "AsynchronousDataAccessor",
    "DataLoader",
    "Error",
    "ICustomArgParser",
    "PoplarExecutor",
    "RecoverableError",
    "UnrecoverableError",
    "createPoptorchError",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "load",
    "logger",
    "module_repr",
    "optim",
    "poptorch_core",
    "profiling",
    "registerCustomArgParser",
    "registerGeometricCustomArgParsers",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "setLogLevel",
    "testing",
    "trainingModel",
]
__all__ += enums.__all__
__all__ += ops.__all__
__all__ += options.__all__
