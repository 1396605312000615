"""Graph: the main graph, or one that others call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

from popart._internal import ir as pb
from popxl.context import get_current_context
from popxl.tensor import Tensor

if TYPE_CHECKING:
    from popxl.ir import Ir


class Graph:
    """As a context manager, it receives the operators that are added inside."""

    _pb_graph: pb.Graph
    _by_ref_inputs: set[Tensor]

    def __init__(self) -> None:
        raise TypeError("Cannot create a Graph directly. Use `ir.create_graph`.")

    @classmethod
    def _from_pb(cls, pb_graph: pb.Graph) -> Graph:
        if pb_graph.front is None:
            own = pb_graph.front = object.__new__(cls)
            own._pb_graph, own._by_ref_inputs = pb_graph, set()
        return pb_graph.front

    @property
    def id(self) -> str:
        return self._pb_graph.id.str()

    name = id

    @property
    def ir(self) -> Ir:
        return self._pb_graph.ir.front

    _ir = ir

    @property
    def main_graph(self) -> Graph:
        return self.ir.main_graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return fronts(self._pb_graph.inputs)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.inputs}

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return fronts(self._pb_graph.outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return fronts(self._pb_graph.getTensors())

    @property
    def variables(self) -> tuple[Any, ...]:
        return fronts(t for t in self._pb_graph.getTensors() if t.kind == "Variable")

    @property
    def constants(self) -> tuple[Any, ...]:
        return fronts(t for t in self._pb_graph.getTensors() if t.kind == "Const")

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        return tuple(map(Graph._from_pb, self._pb_graph.getCalledGraphs()))

    def get_tensor(self, tensor_id: str) -> Tensor:
        return Tensor._from_pb_tensor(self._pb_graph.getTensor(tensor_id))

    def _create_tensor_id(self, name: str | None = None) -> str:
        return self._pb_graph.new_id("/".join((*get_current_context().name_scopes, name or "t")))

    def register_op_created_hook(self, fn: Callable[[pb.Op], object]) -> int:
        """Call ``fn`` on each operator that is added to this graph. Returns a handle."""
        return get_current_context().register_op_created_hook(
            lambda op: op.graph is self._pb_graph and fn(op)
        )

    def remove_op_created_hook(self, handle: int) -> None:
        get_current_context().remove_op_created_hook(handle)

    def __contains__(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            raise TypeError(f"Value must be of type popxl.Tensor, not {type(value)}: {value}")
        return value._pb_tensor.graph is self._pb_graph

    def __enter__(self) -> Self:
        graphs = get_current_context().graphs
        if graphs and graphs[0].ir is not self.ir:
            raise RuntimeError(f"A graph of {self.ir} cannot be entered in one of {graphs[0].ir}.")
        graphs.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        get_current_context().graphs.pop()

    def __repr__(self) -> str:
        return f"Graph[id={self.id} name={self.name}]"


def fronts(tensors: Iterable[pb.Tensor]) -> tuple[Tensor, ...]:
    return tuple(map(Tensor._from_pb_tensor, tensors))
