"""The operators of ``ai.graphcore`` that run a subgraph."""

from typing import Any

from popart._dialect.table import macro
from tremula.onnx import Lowering, Node, Value


@macro("Call")
def call(lowering: Lowering, node: Node, *inputs: Value) -> tuple[Any, ...]:
    return tuple(lowering.graph(node, node["callee"], inputs))
