"""Rewrites of matrix products that suit a CPU."""

import torch
from torch import fx

from tremula._torch import onednn
from tremula.backends.module import add_node, replace_node
from tremula.graph import value

aten = torch.ops.aten
_FEWEST_ONEDNN_MULTIPLICATIONS = 2**21


def _products(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=aten.mm.default)


def separate_biases(graph: fx.Graph) -> None:
    """Write ``addmm`` as a product and a sum, so that the sum fuses with what follows."""
    for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
        if not node.kwargs and value(node).dtype in (torch.float32, torch.float64):
            bias, left, right = node.args
            with graph.inserting_before(node):
                product = add_node(graph, aten.mm.default, left, right)
            node.target, node.args = aten.add.Tensor, (product, bias)


def absorb_transposes(graph: fx.Graph) -> None:
    """Compute ``(a b)'`` as ``b' a'``, so that its readers do not stride through memory."""
    for node in _products(graph):
        chain = [node]
        while [user.target for user in chain[-1].users] == [aten.t.default]:
            chain += chain[-1].users
        if len(chain) % 2 == 0:
            with graph.inserting_before(node):
                left, right = (add_node(graph, aten.t.default, x) for x in node.args)
                replace_node(chain[-1], add_node(graph, aten.mm.default, right, left))


def use_onednn(graph: fx.Graph, frozen: set[fx.Node]) -> None:
    """Send large products to oneDNN where that beats BLAS, and pack their frozen operands."""
    for node in _products(graph):
        left, right = map(value, node.args)  # type: ignore[arg-type]
        large = left.numel() * right.shape[1] >= _FEWEST_ONEDNN_MULTIPLICATIONS
        pack = node.args[1] in frozen
        suits = large and left.dtype == torch.float32 and left.is_contiguous()
        if suits and onednn.multiplies_faster(packed=pack):
            with graph.inserting_before(node):
                weight = add_node(graph, aten.t.default, node.args[1])
                weight = add_node(graph, aten.contiguous.default, weight)
                if pack:
                    weight = add_node(graph, onednn.PACK_LINEAR, weight, len(left), like=weight)
                operands: tuple = (node.args[0], weight, None, "none", [], "")
                replace_node(node, add_node(graph, onednn.LINEAR, *operands, like=node))
