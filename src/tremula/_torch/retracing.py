"""Traces a Graph again, with changes."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, fx

from tremula._torch.tracing import CPU, Tracer, map_tensors
from tremula.graph import Apply, Graph, Key, Spec, add_copy, tensors_in, value


def retrace_some(
    graph: Graph,
    chosen: Callable[[fx.Node], object],
    apply: Apply,
    extra: Callable[[], Mapping[Key, Tensor]] = dict,
) -> Graph:
    """As ``retrace``, but far quicker, for an ``apply`` that changes only the ``chosen`` nodes.

    The others are copied, unless an operand's form has changed.
    """
    tracer = Tracer.continuing(graph, CPU)
    new: dict[Any, Any] = {x: tracer.node(tracer.inputs[key]) for key, x in graph.inputs.items()}
    changed: set[fx.Node] = set()

    def fake(old: fx.Node) -> Tensor:
        tracer.bind(value(new[old]), new[old])
        return value(new[old])

    with tracer.active(gradients=False):
        for node in graph.nodes:
            is_part = node.target is operator.getitem
            if is_part and not isinstance(new[node.args[0]], fx.Node):
                new[node] = new[node.args[0]][node.args[1]]
            elif not is_part and (chosen(node) or not changed.isdisjoint(node.all_input_nodes)):
                tracer.note = node.meta["note"]
                operands: Any = fx.map_arg((node.args, node.kwargs), fake)
                result = apply(node, operands[0], dict(operands[1]))
                new[node] = map_tensors(tracer.node, result)
                if _forms(result) != _forms(value(node)):
                    changed.update([node] if isinstance(result, Tensor) else node.users)
            else:
                new[node] = add_copy(tracer.graph, node, new.__getitem__)
        outputs = {key: new[node] for key, node in graph.outputs.items()}
        return tracer.finish_at(outputs | {key: tracer.node(x) for key, x in extra().items()})


def _forms(result: Any) -> list[Any]:
    return [(Spec.of(x), x.storage_offset()) for x in tensors_in(result)]
