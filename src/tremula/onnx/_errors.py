"""The importer's errors. Each names the node or tensor at fault."""

import contextlib
from collections.abc import Iterable, Iterator

from tremula.errors import InputError, TremulaError


class ModelError(TremulaError):
    """The model is corrupt, or asks for something that cannot be done."""

    def __str__(self) -> str:
        return self.message + (f"\n  In {self.source}" if self.source else "")


class ExternalDataError(ModelError):
    """The model itself was read, but a tensor that it keeps in another file cannot be."""


class LimitError(ModelError):
    """The model as a whole passes a limit, so it is no use looking for more faults."""


class UnknownOperatorError(ModelError):
    """``operators`` holds every (domain, name) that has no implementation."""

    def __init__(
        self, message: str, source: str | None = None, operators: tuple[tuple[str, str], ...] = ()
    ) -> None:
        super().__init__(message, source)
        self.operators = operators


class NotStaticError(ModelError):
    """A shape or trip count depends on the values of the inputs or state in ``tensors``."""

    def __init__(
        self, message: str, source: str | None = None, tensors: tuple[str, ...] = ()
    ) -> None:
        super().__init__(message, source)
        self.tensors = tensors


@contextlib.contextmanager
def collecting(faults: list[TremulaError]) -> Iterator[None]:
    try:
        yield
    except (ModelError, InputError) as error:
        faults.append(error)


def raise_together(faults: Iterable[TremulaError]) -> None:
    """Raises the first fault, if there is one, with the others' messages after its own."""
    errors = list({str(error): error for error in faults}.values())
    if len(errors) > 1:
        errors[0].message, errors[0].source = errors[0].args = "\n".join(map(str, errors)), ""
    if errors:
        raise errors[0]
