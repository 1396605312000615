"""How a call's arguments are taken apart. Libraries look for ``ArgsParser`` here."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from poptorch._errors import create_error
from poptorch._executor.arguments import ArgsParser
from tremula.capture.containers import PARSERS

__all__ = ["ArgsParser", "ICustomArgParser", "registerCustomArgParser"]


class ICustomArgParser(abc.ABC):
    """Teaches PopTorch where the tensors are in a class of your own."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]:
        """Yield the tensors of ``struct``, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """Return a new object like the original, taking its tensors from the iterator."""


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Let a type and its subclasses be inputs and outputs. None removes the type's parser."""
    if arg_parser is None:
        PARSERS.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        PARSERS[arg_data_type] = arg_parser
    else:
        raise create_error("arg_parser must inherit from ICustomArgParser")
