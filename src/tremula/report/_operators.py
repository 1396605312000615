"""Times a routine's operators, by running them again on its real arguments.

A routine's graph is a pure function, so this changes no state. It also works for compiled
code, inside which no profiler can tell one operator from the next.
"""

import math
import operator
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import call, tensors_in, value
from tremula.kernels.frozen import is_pure
from tremula.transforms.routine import Routine

_DROPPED = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
"""No back end runs these."""
_TRIES = 2
"""The quickest counts: one pause of the process would be multiplied by the routine's runs."""


@dataclass(frozen=True)
class OperatorTime:
    name: str
    operands: str
    seconds: float | None
    """None for an operator that cannot safely run twice."""


def clock(devices: Iterable[torch.device]) -> float:
    """The time at which the devices have finished all that they were given."""
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return time.perf_counter()


def replay(routine: Routine, arguments: Sequence[Tensor]) -> list[OperatorTime]:
    graph, devices, times = routine.for_direct.graph, [routine.device], []
    given = dict(zip(routine.arguments, arguments, strict=True))
    values: dict[fx.Node, Any] = {node: given[key] for key, node in graph.inputs.items()}
    last_use = {operand: node for node in graph.nodes for operand in node.all_input_nodes}
    for node in graph.nodes:
        operands: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        args, kwargs = operands
        if node.target is operator.getitem:
            values[node] = operator.getitem(*args)
        elif node.target in _DROPPED:
            values[node] = args[0]
        elif is_pure(node):
            seconds = math.inf
            for _ in range(_TRIES):
                started = clock(devices)
                values[node] = call(node, args, dict(kwargs))
                seconds = min(seconds, clock(devices) - started)
            times.append(_timed(node, seconds))
        else:
            values[node] = _zeros(value(node), routine.device)
            times.append(_timed(node, None))
        for operand in node.all_input_nodes:
            if last_use[operand] is node:
                del values[operand]
    return times


def _zeros(like: Any, device: torch.device) -> Any:
    if isinstance(like, Tensor):
        return torch.zeros(like.shape, dtype=like.dtype, device=device)
    return [_zeros(item, device) for item in like] if isinstance(like, list | tuple) else like


def _timed(node: fx.Node, seconds: float | None) -> OperatorTime:
    name = str(getattr(node.target, "overloadpacket", node.target))
    name = name.removeprefix("aten.").replace("tremula_kernels.", "kernel: ")
    operands = [x for operand in node.all_input_nodes for x in tensors_in(value(operand))]
    shapes = [str(list(x.shape)) for x in operands[:4]] + ["..."] * (len(operands) > 4)
    return OperatorTime(name, ", ".join(shapes), seconds)
