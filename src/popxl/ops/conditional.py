"""Runs one of two graphs."""

from collections.abc import Iterable
from typing import Any

from popart._internal import ir as _ir
from popart._internal.ir.op import IfOp
from popxl.context import get_current_context
from popxl.graph import Graph
from popxl.ops.call import ByName, CallSiteInfo, bind, require_fit
from popxl.ops.utils import check_in_graph
from popxl.tensor import Tensor


class ConditionalSiteInfo(CallSiteInfo):
    """The parent's inputs are the condition, then one branch's, and then the other's."""

    @property
    def called_graph(self) -> tuple[Graph, ...]:
        return tuple(map(Graph._from_pb, self._op.branches))

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        return _within(self._op.spans[not then_branch], idx)

    def parent_to_graph_input_index(self, idx: int) -> int:
        return self._op.spans[not self.is_parent_index_in_then_branch(idx)].index(idx)

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        if not any(idx in span for span in self._op.spans):
            raise IndexError(f"Invalid parent graph input index {idx}")
        return idx in self._op.spans[0]

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        return _within(range(len(self._op.outputs)), idx)

    parent_to_graph_output_index = graph_to_parent_output_index

    def _ends(self) -> Iterable[tuple[_ir.Tensor, _ir.Tensor]]:
        op = self._op
        for graph, span in zip(op.branches, op.spans, strict=True):
            yield from zip(graph.inputs, map(op.inTensor, span), strict=False)
            yield from zip(graph.outputs, op.getOutputTensors(), strict=False)

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = True
    ) -> None:
        raise NotImplementedError("A branch cannot change its caller's tensors. Return new values.")


def _within(span: range, index: int) -> int:
    if not 0 <= index < len(span):
        raise IndexError(f"Invalid graph index {index}")
    return span[index]


def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: ByName = None,
    else_inputs_dict: ByName = None,
    check_inputs: bool = True,
) -> ConditionalSiteInfo:
    context = get_current_context()
    parent, branches = context.graph, (then_branch._pb_graph, else_branch._pb_graph)
    check_in_graph(parent, cond=cond)
    first = bind(then_branch, "then_branch", then_inputs, then_inputs_dict, check_inputs)
    second = bind(else_branch, "else_branch", else_inputs, else_inputs_dict, check_inputs)
    if cond.nelms != 1:
        raise ValueError(f"A condition is one value, not {cond}. To choose elements, use `where`.")
    if len(then_branch.outputs) != len(else_branch.outputs):
        raise ValueError("`then_branch` and `else_branch` must have the same number of outputs.")
    if then_branch._by_ref_inputs or else_branch._by_ref_inputs:
        raise NotImplementedError("A branch cannot take a TensorByRef. Return the new value.")
    for own, other in zip(*(graph.outputs for graph in branches), strict=True):
        require_fit(other, own, "The other branch's output")

    ids = [parent._create_tensor_id(output.name) for output in then_branch.outputs]
    op = IfOp(parent._pb_graph, context._get_op_settings("conditional"), branches)
    context._op_created(op.add([cond._pb_tensor, *first, *second], ids))
    return ConditionalSiteInfo(op)


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: ByName = None,
    else_inputs_dict: ByName = None,
) -> tuple[Tensor, ...]:
    """The outputs of the branch that ``cond`` picks. Replicas may pick differently."""
    inputs = then_inputs, else_inputs, then_inputs_dict, else_inputs_dict
    return conditional_with_info(cond, then_branch, else_branch, *inputs).outputs
