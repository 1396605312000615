"""The SDK's exception types, and the translation of the engine's errors into them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

from tremula._torch.tracing import DynamicOutputShapeException
from tremula.errors import LossError, ShapeError, TremulaError, describe_source, user_source
from tremula.sdk.poptorch_names import ENTRIES

__all__ = [
    "ConfigFileError",
    "Error",
    "RecoverableError",
    "UnrecoverableError",
    "create_error",
    "impossible",
    "require",
    "sdk_errors",
    "translate",
]


class Error(Exception):
    """What PopTorch raises for a model, an option or an input that it cannot accept."""

    __module__ = "poptorch.poptorch_core"

    type: str = ""
    message: str = ""
    location: str = ""
    """``file:line`` in the user's program, where it is known."""


class RecoverableError(Error):
    """A hardware fault that a reset would clear. Virtual IPUs have none."""

    __module__ = "poptorch.poptorch_core"

    recovery_action: str = ""


class UnrecoverableError(Error):
    """A permanent hardware fault. Virtual IPUs have none."""

    __module__ = "poptorch.poptorch_core"


class _DynamicShapeError(Error, DynamicOutputShapeException):
    """The SDK lets PyTorch's exception through, so programs catch either."""

    __init__ = Error.__init__
    __repr__ = Error.__repr__
    __eq__, __hash__ = Error.__eq__, Error.__hash__  # PyTorch's class is a dataclass.


class ConfigFileError(Exception):
    """A file of options cannot be read."""

    __module__ = "poptorch.options"


def create_error(
    message: str,
    source: str | None = None,
    kind: str = "poptorch_py_error",
    cls: type[Error] = Error,
) -> Error:
    """An Error that ends with the user's line: ``source``, or else the one now running."""
    source = source or user_source()
    error = cls(f"'{kind}': {message}{describe_source(source)}")
    error.type, error.message, error.location = kind, message, source or ""
    return error


def require(condition: object, message: str) -> None:
    """Raise where the SDK asserts. Unlike ``assert``, this survives ``python -O``."""
    if not condition:
        raise AssertionError(message)


def impossible(name: str) -> Callable[..., NoReturn]:
    """A function that raises, with the way round that the table of names gives."""
    way_round = next(entry.note for entry in ENTRIES if entry.name == f"poptorch.{name}")

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise create_error(f"{name.rpartition('.')[2]} needs the Poplar SDK itself. {way_round}")

    return refuse


def translate(error: TremulaError) -> Error:
    message = error.message
    if isinstance(error, LossError) and error.found == 0:
        message = (
            "Couldn't find a loss in graph! Compute the loss inside forward(), with one of "
            "PyTorch's loss functions or by passing it through poptorch.identity_loss()."
        )
    elif isinstance(error, LossError) and error.found > 1:
        message = (
            "Multiple independent losses found in graph. Graph must have one final loss. "
            "Wrap final graph loss in poptorch.identity_loss."
        )
    cls = _DynamicShapeError if isinstance(error, ShapeError) else Error
    return create_error(message, error.source, "poptorch_cpp_error", cls)


@contextlib.contextmanager
def sdk_errors() -> Iterator[None]:
    """A context, or a decorator, that translates the engine's errors."""
    try:
        yield
    except TremulaError as error:
        raise translate(error) from None
