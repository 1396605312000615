"""Makes bad data an error that the runtime can raise.

In compiled code, an index out of range would abort the process. So each index is checked
and replaced by a harmless one, and the graph gains a ``Key("check", n)`` output that holds
an offending value, or ``PASSED``.
"""

from dataclasses import replace
from typing import Any

from torch import fx

from tremula._torch.functional import bind_arguments
from tremula._torch.retracing import retrace_some
from tremula.graph import (
    Graph,
    Key,
    ancestors,
    call,
    descendants,
    family_of,
    is_view,
    namespace_of,
    tensors_in,
    value,
)
from tremula.program import RANDOM, Program, note
from tremula.transforms.checks.checker import COVERED_BY, PASSED, Check, Checker
from tremula.transforms.checks.floats import FloatChecks
from tremula.transforms.checks.operands import RULES, Rule

__all__ = ["PASSED", "Check", "add_checks", "hoist_checks"]


def _rule_for(node: fx.Node) -> Rule | None:
    return RULES.get(family_of(node))


def add_checks(program: Program, floats: bool) -> tuple[Program, tuple[Check, ...]]:
    graph, checker = program.graph, Checker()
    assumed = {node: key.name[1] for key, node in graph.outputs.items() if key.kind == "assumption"}
    if not floats and not assumed and not any(map(_rule_for, graph.nodes)):
        return program, ()
    float_checks = FloatChecks(program, checker) if floats else None

    def apply(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        checker.source = note(node).source
        if rule := _rule_for(node):
            arguments = bind_arguments(node.target, args, kwargs)
            arguments |= rule(checker, arguments)
            args = tuple(arguments.values())[: len(args)]
            kwargs = {name: arguments[name] for name in kwargs}
        result = call(node, args, kwargs)
        if node in assumed:
            checker.require(result, 0, assumed[node])
        if float_checks is not None:
            float_checks.visit(node, (args, kwargs), result)
        return result

    def is_checked(node: fx.Node) -> object:
        return floats or node in assumed or _rule_for(node)

    graph = retrace_some(graph, is_checked, apply, lambda: checker.results)
    outputs = {key: node for key, node in graph.outputs.items() if key.kind != "assumption"}
    return replace(program, graph=graph.extract(outputs)), tuple(checker.checks)


def hoist_checks(program: Program) -> tuple[Program, Graph]:
    """Split off the checks that can run on a whole call's data before anything changes.

    Those are the checks of labels, token ids and positions. Any that remain make the runtime
    keep a copy of the state during each call, to go back to.
    """
    graph = program.graph
    changing = {RANDOM, *graph.outputs, *(Key("state", name) for name in program.trainable)}
    unknown = {node for key, node in graph.inputs.items() if key in changing}
    from_data = descendants(node for key, node in graph.inputs.items() if key.kind == "input")

    def is_cheap(node: fx.Node) -> bool:
        if node.op == "placeholder":
            return node not in unknown
        if namespace_of(node) != "aten":
            return False
        floats = any(t.is_floating_point() for t in tensors_in(value(node)))
        return is_view(node) or not (floats and node in from_data)

    early = {
        key: node
        for key, node in graph.outputs.items()
        if key.kind == "check" and all(map(is_cheap, ancestors([node])))
    }
    rest = graph.extract({key: node for key, node in graph.outputs.items() if key not in early})
    # The step runs only if such an index is good. Work on the weights alone may run sooner.
    in_step = descendants(node for key, node in rest.inputs.items() if key.kind == "input")
    needless = [node for node in in_step if node.meta.get(COVERED_BY) in early]
    for node in needless:
        node.replace_all_uses_with(node.args[1])  # type: ignore[arg-type]
    rest = rest.extract(rest.outputs) if needless else rest
    return replace(program, graph=rest), graph.extract(early)
