"""PopTorch's API, running on Tremula."""

from poptorch._errors import ConfigFileError, Error, RecoverableError, UnrecoverableError
from poptorch._logging import setLogLevel
from poptorch._structure import ICustomArgParser, registerCustomArgParser
from poptorch.enums import *  # noqa: F403
from poptorch.options import *  # noqa: F403
