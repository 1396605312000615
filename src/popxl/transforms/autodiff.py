"""``autodiff``, and what says how to call the graph that it makes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from popart._internal import ir as _ir
from popart._internal.autodiff import Autodiff
from popart._internal.ir import ExpectedConnectionType as ExpectedConnectionType
from popart._internal.types import is_float
from popxl.graph import Graph
from popxl.ops.call import CallSiteInfo
from popxl.ops.utils import check_in_graph
from popxl.tensor import Tensor


@dataclass(frozen=True, repr=False)
class ExpectedConnection:
    """An input or output of a gradient graph: a forward tensor, or the gradient of one."""

    _fwd_graph: _ir.Graph
    _pb_ec: _ir.ExpectedConnection

    @classmethod
    def _from_pb(cls, fwd_graph: _ir.Graph, pb_ec: _ir.ExpectedConnection) -> "ExpectedConnection":
        return cls(fwd_graph, pb_ec)

    @property
    def fwd_tensor(self) -> Tensor:
        return Tensor._from_pb_tensor(self._fwd_graph.getTensor(self._pb_ec.fwdId))

    @property
    def connection_type(self) -> ExpectedConnectionType:
        return self._pb_ec.type

    def __repr__(self) -> str:
        return f"({self.connection_type}, {self.fwd_tensor})"


class GradGraphInfo:
    """A gradient ``graph``, and what its inputs and outputs are in terms of ``forward_graph``."""

    def __init__(self, forward: _ir.Graph, info: _ir.BwdGraphInfo) -> None:
        self._pb_bwd_info = info
        self.forward_graph = Graph._from_pb(forward)
        self.graph = Graph._from_pb(forward.ir.getGraph(info.bwdGraphId))
        self.expected_inputs = tuple(ExpectedConnection(forward, x) for x in info.expectedInputs)
        self.expected_outputs = tuple(ExpectedConnection(forward, x) for x in info.expectedOutputs)
        self._expected_inputs = self.expected_inputs
        self.inputs = tuple(x.fwd_tensor for x in self.expected_inputs)
        self.outputs = tuple(x.fwd_tensor for x in self.expected_outputs)

    @classmethod
    def _from_pb(cls, ir: _ir.Ir, forward: _ir.Graph, info: _ir.BwdGraphInfo) -> "GradGraphInfo":
        return cls(forward, info)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The activations of one forward call, as the gradient graph's ``inputs_dict``."""
        if fwd_call_info.called_graph is not self.forward_graph:
            raise TypeError("The called graph does not match the graph that was differentiated.")
        return {
            tensor: fwd_call_info.graph_to_parent(meant.fwd_tensor)
            for tensor, meant in zip(self.graph.inputs, self.expected_inputs, strict=False)
            if meant.connection_type is ExpectedConnectionType.Fwd
        }

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """The gradient of each of the forward graph's inputs, from a call of the gradient graph."""
        return dict(zip(self.outputs, grad_call_info.outputs, strict=False))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """The same, by the tensors that the forward call was given."""
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {fwd_call_info.graph_to_parent(tensor): x for tensor, x in gradients.items()}

    def __repr__(self) -> str:
        return (
            f"GradGraphInfo[\n  graph={self.graph.id}\n"
            f"  expected_inputs={[*self.expected_inputs]}\n"
            f"  expected_outputs={[*self.expected_outputs]}\n]"
        )


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> Any:
    """Build the gradient graph of ``graph``, which gains the activations for it as outputs.

    The gradient graph takes the gradients of ``grads_provided`` (by default, all outputs), and then
    activations. It gives those of ``grads_required`` (by default, all floating-point inputs).
    ``called_graphs_grad_info`` has gradient graphs to use for graphs that ``graph`` calls.

    Returns a GradGraphInfo or, with ``return_all_grad_graphs``, one for each graph it went into.
    """
    if grads_required is None:
        grads_required = (tensor for tensor in graph.inputs if is_float(tensor._pb_tensor.info))
    provided, required = (
        [*(graph.outputs if grads_provided is None else grads_provided)],
        [*grads_required],
    )
    for name, tensors in (("grads_provided", provided), ("grads_required", required)):
        check_in_graph(graph, **{f"{name}[{index}]": t for index, t in enumerate(tensors)})

    given = {k._pb_graph: v._pb_bwd_info for k, v in (called_graphs_grad_info or {}).items()}
    transform = Autodiff(given)
    transform.differentiate(
        graph._pb_graph, [t._pb_tensor for t in provided], [t._pb_tensor for t in required]
    )
    made = {Graph._from_pb(own): GradGraphInfo(own, info) for own, info in transform.made.items()}
    return {**(called_graphs_grad_info or {}), **made} if return_all_grad_graphs else made[graph]
