"""Tensors whose values follow from constants alone, so that ``forward`` may read them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, fx

from tremula._torch.tracing import Tracer, is_fake, real_tensors, storage_id
from tremula.graph import map_operands, tensors_in


class ConstantValues:
    """Computes nothing until a value is asked for, and nothing twice."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._storages: set[int] = set()
        self._pending: list[fx.Node] = []
        self._values: dict[fx.Node, Any] = {}

    def holds(self, values: Any) -> bool:
        """Whether every tensor in ``values`` is known."""
        return all(not is_fake(t) or storage_id(t) in self._storages for t in tensors_in(values))

    def add(self, tensors: Iterable[Tensor], nodes: Iterable[fx.Node] = ()) -> None:
        """``nodes``, which read only known tensors, have computed or changed ``tensors``."""
        self._storages.update(map(storage_id, tensors))
        self._pending += nodes

    def discard(self, tensors: Iterable[Tensor]) -> None:
        self._storages.difference_update(map(storage_id, tensors))

    def value(self, tensor: Tensor) -> Tensor:
        """A real copy of a known tensor."""
        tracer, values = self._tracer, self._values
        wanted = tracer.node(tensor)
        for key, constant in tracer.constants.items():
            values.setdefault(tracer.node(tracer.inputs[key]), constant)
        with real_tensors():
            for node in self._pending:
                args, kwargs = map_operands(node, values.__getitem__)
                function: Any = node.target
                values[node] = function(*args, **kwargs)
            self._pending.clear()
            return values[wanted].clone()
