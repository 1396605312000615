"""Traces a Graph again, with changes."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, fx

from tremula._torch.tracing import CPU, Tracer, map_tensors
from tremula.graph import Apply, Graph, Key, Spec, add_copy, map_operands, tensors_in, value


def replay(
    graph: Graph, tracer: Tracer, load: Callable[[Key], Tensor], apply: Apply
) -> dict[Key, Tensor]:
    """``graph.run`` under an active ``tracer``. New nodes inherit the note of the old one."""

    def noted(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer.note = node.meta["note"]
        return apply(node, args, kwargs)

    return graph.run(load, noted)


def retrace(graph: Graph, apply: Apply, spec: Callable[[Spec], Spec] = lambda spec: spec) -> Graph:
    """Trace ``graph`` again, with ``apply`` computing each node. ``spec`` may change the inputs."""
    tracer = Tracer()

    def load(key: Key) -> Tensor:
        new = spec(Spec.of(value(graph.inputs[key])))
        if key in graph.constants:
            return tracer.constant(graph.constants[key]).to(new.dtype)
        return tracer.input(key, new)

    with tracer.active(gradients=False):
        return tracer.finish(replay(graph, tracer, load, apply))


def retrace_some(
    graph: Graph,
    chosen: Callable[[fx.Node], object],
    apply: Apply,
    extra: Callable[[], Mapping[Key, Tensor]] = dict,
) -> Graph:
    """As ``retrace``, but far quicker, for an ``apply`` that changes only the ``chosen`` nodes.

    The others are copied, unless an operand's form has changed. ``extra``, called last, adds
    outputs.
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
                result = apply(node, *map_operands(node, fake))
                new[node] = map_tensors(tracer.node, result)
                if _forms(result) != _forms(value(node)):
                    changed.update([node] if isinstance(result, Tensor) else node.users)
            else:
                new[node] = add_copy(tracer.graph, node, new.__getitem__)
        outputs = {key: new[node] for key, node in graph.outputs.items()}
        return tracer.finish_at(outputs | {key: tracer.node(x) for key, x in extra().items()})


def _forms(result: Any) -> list[Any]:
    return [(Spec.of(x), x.storage_offset()) for x in tensors_in(result)]
