"""Carries on past a node that fails, so that one error names all the faults of a call."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import onnx

from tremula.errors import InputError, TremulaError
from tremula.onnx._errors import LimitError, ModelError, NotStaticError, raise_together
from tremula.onnx._structure import reads

Item = TypeVar("Item")
_MOST_FAULTS = 100


class Faults:
    """Those of one lowering or run, in its main graph, subgraphs and functions."""

    def __init__(self) -> None:
        self._count = 0

    def each(
        self,
        items: Iterable[Item],
        lower: Callable[[Item], None],
        proto_of: Callable[[Item], onnx.NodeProto],
    ) -> None:
        """Lowers the nodes of one graph, but for those that depend on one that has failed."""
        errors: list[TremulaError] = []
        unknown: set[str] = set()
        for item in items:
            if errors and not unknown.isdisjoint(reads(proto_of(item))):
                unknown.update(proto_of(item).output)
                continue
            try:
                lower(item)
            except NotStaticError:
                if not errors:  # Callers may try another way, so it is not a fault as yet.
                    raise
                unknown.update(proto_of(item).output)
            except (ModelError, InputError) as error:
                errors.append(error)
                unknown.update(proto_of(item).output)
                self._count += _MOST_FAULTS if isinstance(error, LimitError) else 1
                if self._count >= _MOST_FAULTS:
                    break
        raise_together(errors)
