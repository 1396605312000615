"""Draws an Ir for Graphviz."""

import json
import os
from pathlib import Path

from popart._internal.ir import Ir
from tremula.files import replacing


def checkpoint(ir: Ir, name: str) -> None:
    """Write ``{name}.dot``, if the options or POPART_DOT_CHECKS ask for it."""
    asked = {*ir.options.dotChecks, *os.environ.get("POPART_DOT_CHECKS", "").split(":")}
    if {"ALL", name.upper()}.isdisjoint(word.upper() for word in asked):
        return
    lines = ["digraph {"]
    for number, graph in enumerate(ir.graphs.values()):
        lines.append(f"subgraph cluster_{number} {{ label={json.dumps(graph.id or 'main')};")
        for op in graph.ops.values():
            lines.append(f"{op.id} [label={json.dumps(op.opType())}, shape=box];")
            lines += [f"{json.dumps(repr(t))} -> {op.id};" for t in op.getInputTensors()]
            lines += [f"{op.id} -> {json.dumps(repr(t))};" for t in op.getOutputTensors()]
        lines.append("}")
    with replacing(Path(ir.options.logDir, f"{name}.dot")) as file:
        file.write("\n".join([*lines, "}\n"]).encode())
