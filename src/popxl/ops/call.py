"""Calls and loops: operators that run other graphs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import popart
from popart._internal import ir as _ir
from popart._internal.ir.op import CallOp, LoopOp
from popxl import dtypes
from popxl.context import gcg, get_current_context
from popxl.graph import Graph, fronts
from popxl.tensor import Tensor
from popxl.utils import table_to_string

ByName = Mapping[Tensor, Any] | None


class CallSiteInfo:
    """One call of a graph. It maps the graph's tensors to those of the caller, its parent."""

    def __init__(self, subgraph_op: Any) -> None:
        self._op = subgraph_op

    @property
    def called_graph(self) -> Any:
        return Graph._from_pb(self._op.callee)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return fronts(self._op.getInputTensors())

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return fronts(self._op.getOutputTensors())

    def parent_input(self, idx: int) -> Tensor:
        return Tensor._from_pb_tensor(self._op.inTensor(idx))

    def parent_output(self, idx: int) -> Tensor:
        return Tensor._from_pb_tensor(self._op.outTensor(idx))

    def graph_to_parent_input_index(self, idx: int) -> int:
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        return self._op.subgraphOutToOpOutIndex(idx)

    def parent_to_graph_output_index(self, idx: int) -> int:
        return self._op.opOutToSubgraphOutIndex(idx)

    def _ends(self) -> Iterable[tuple[_ir.Tensor, _ir.Tensor]]:
        """Each input and then each output of the graph, with the parent's tensor for it."""
        op = self._op
        yield from ((op.callee.inputs[index], t) for index, t in op.getInputIndexMap().items())
        yield from zip(op.callee.outputs[op.skipped :], op.getOutputTensors(), strict=False)

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        for inner, outer in self._ends():
            if inner is graph_tensor._pb_tensor:
                return Tensor._from_pb_tensor(outer)
        raise ValueError(
            f"Tensor {graph_tensor.name} is not an input or output of the called graph."
        )

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """The first of the graph's inputs that it is given for."""
        self._require_input(parent_tensor)
        found = (inner for inner, outer in self._ends() if outer is parent_tensor._pb_tensor)
        return Tensor._from_pb_tensor(next(found))

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        """Pass this input by reference: the parent sees what the graph writes to it."""
        self._require_input(parent_tensor)
        for index, tensor in self._op.inputs.items():
            if tensor is parent_tensor._pb_tensor:
                _by_reference(self._op, index, infer_modified_regions)

    def _require_input(self, tensor: Tensor) -> None:
        if not self._op.hasInputTensor(tensor._pb_tensor):
            raise ValueError(f"Tensor {tensor.name} is not a parent graph input of the call site.")


def _by_reference(op: CallOp | LoopOp, index: int, only_if_written: bool = False) -> None:
    if not only_if_written or op.callee.inputs[index].is_written():
        op.modified |= {index}


def require_fit(given: _ir.Tensor, target: _ir.Tensor, role: str) -> None:
    """A copy between graphs can change the shape, but not the size or the type."""
    if any(getattr(given.info, n)() != getattr(target.info, n)() for n in ("nelms", "dataType")):
        raise popart.popart_exception(f"{role} {given} does not fit {target}.")


def bind(
    graph: Graph, role: str, inputs: Iterable[Any] | None, by_name: ByName, check: bool
) -> list[_ir.Tensor]:
    """The current graph's tensors for the inputs of ``graph``, in order. Data becomes constants."""
    flat = [x for item in inputs or () for x in (item if _is_several(item) else [item])]
    targets = graph.inputs
    if graph is gcg() or graph is graph.main_graph:
        raise ValueError(f"{graph} cannot be called from here: calls cannot form a cycle.")
    if len(flat) > len(targets):
        raise ValueError(
            f"Too many inputs have been provided to the {role} graph: {len(flat)} for the "
            f"{len(targets)} of {graph}."
        )
    given = dict(zip(targets, flat, strict=False))
    for target, value in (by_name or {}).items():
        if target not in targets:
            raise ValueError(
                f"The graph input tensor {target} is not in the {role} graph, {graph}."
            )
        if target in given:
            raise ValueError(f"Graph input tensor is specified twice, also by position: {target}")
        given[target] = value
    if check and (missing := [(i, t.id) for i, t in enumerate(targets) if t not in given]):
        raise ValueError(
            f"Not enough inputs have been provided for the {role} graph, {graph}. It lacks:\n"
            + table_to_string([("Index", "Graph Tensor"), *missing])
        )
    return [_argument(given[target], target) for target in targets if target in given]


def _is_several(item: object) -> bool:
    return isinstance(item, Iterable) and not isinstance(item, str) and getattr(item, "ndim", 1) > 0


def _argument(value: Any, target: Tensor) -> _ir.Tensor:
    try:
        tensor = target._ensure_tensor(value)
    except ValueError as error:
        raise TypeError(f"{value!r} could not be coerced into a tensor for {target}.") from error
    if tensor not in gcg():
        raise ValueError(f"The parent input tensor {tensor} is not in the parent graph, {gcg()}.")
    require_fit(tensor._pb_tensor, target._pb_tensor, "The argument")
    return tensor._pb_tensor


def _ids(graph: Graph, like: Graph) -> list[str]:
    return [graph._create_tensor_id(output.name) for output in like.outputs]


def _add_call(graph: Graph, arguments: Sequence[_ir.Tensor]) -> CallOp:
    context, parent = get_current_context(), gcg()
    op = CallOp(parent._pb_graph, context._get_op_settings("call"), graph._pb_graph)
    context._op_created(op.add(arguments, _ids(parent, graph)))
    return op


def _by_ref_indices(graph: Graph, count: int) -> list[int]:
    return [i for i, tensor in enumerate(graph.inputs[:count]) if tensor in graph._by_ref_inputs]


def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: ByName = None, check_inputs: bool = True
) -> CallSiteInfo:
    op = _add_call(graph, bind(graph, "called", inputs, inputs_dict, check_inputs))
    for index in _by_ref_indices(graph, len(op.inputs)):
        _by_reference(op, index)
    return CallSiteInfo(op)


def call(graph: Graph, *inputs: Any, inputs_dict: ByName = None) -> tuple[Tensor, ...]:
    """Run ``graph`` on copies of the inputs, given by position or by the graph's own tensors."""
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: ByName = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    """Its ``called_graph`` takes a count and a condition first, and calls ``graph``."""
    carried, context, parent = len(graph.outputs), get_current_context(), gcg()
    if repeat_count < 0:
        raise ValueError(f"Repeat count must be >= 0, not {repeat_count}.")
    if len(graph.inputs) < carried:
        raise ValueError(
            f"To repeat the subgraph {graph.id}, each of its {carried} outputs needs an input."
        )
    arguments = bind(graph, "called", inputs, inputs_dict, check_inputs)
    for output, target in zip(graph._pb_graph.outputs, graph._pb_graph.inputs, strict=False):
        require_fit(output, target, "For the next trip, the output")

    with parent.ir.create_empty_graph(f"{graph.id}__loop_wrapper") as body:
        inner = body._pb_graph
        for name, kind in (("Iterator___", dtypes.int32), ("LoopCond___", dtypes.bool)):
            inner.add_input(inner.new_id(name), _ir.TensorInfo(kind._pb_dtype, ()))
        copies = [inner.add_input(inner.new_id(t.name), t.info) for t in arguments]
        trip = _add_call(graph, copies)
        inner.outputs = [inner.inputs[1], *trip.getOutputTensors()]

    loop = LoopOp(parent._pb_graph, context._get_op_settings("repeat"), inner)
    loop.setTripCountValue(int(repeat_count))
    context._op_created(loop.add(arguments, _ids(parent, graph), first=loop.FIRST))
    for index in _by_ref_indices(graph, len(arguments)):
        _by_reference(trip, index, only_if_written=index >= carried)
        _by_reference(loop, index + loop.FIRST, only_if_written=index >= carried)
        body._by_ref_inputs.add(body.inputs[index + loop.FIRST])
    return CallSiteInfo(loop)


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: ByName = None
) -> tuple[Tensor, ...]:
    """Call ``graph`` so many times. Each trip's outputs are the next one's first inputs."""
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs
