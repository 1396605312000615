"""Decides how many micro-batches run as one computation.

Micro-batches of one weight update see the same weights, so they can run side by side, unless
one writes a buffer that the next reads. A buffer that feeds only its own update, and changes
as ``new = slope * old + term``, does not stand in the way: running statistics, moving
averages and counters are brought up to date afterwards, in micro-batch order.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import Key, descendants, family_of, namespace_of, new_bytes, value
from tremula.plan import Plan
from tremula.program import Program
from tremula.transforms.nesting import kept_inside

aten = torch.ops.aten
_MB = 2**20
_CPU_CACHE_BYTES = 64 * _MB
_CPU_ACTIVATIONS_PER_WEIGHT_BYTE = 8


@dataclass(frozen=True)
class Fusion:
    width: int
    reason: str
    """Why it is no wider."""
    slopes: Mapping[str, float] = field(default_factory=dict)
    """For each buffer that is brought up to date afterwards."""


def _product(node: fx.Node, slope: Callable[[Any], Any]) -> float | None:
    x, factor = node.args[:2]
    if not isinstance(factor, int | float) or node.kwargs:
        return None
    return slope(x) * (factor if node.target in (aten.mul.Tensor, aten.mul.Scalar) else 1 / factor)


_Slope = Callable[[Any, Callable[[Any], float]], float | None]
_AFFINE: dict[Any, _Slope] = {
    aten.add: lambda n, slope: slope(n.args[0]) + n.kwargs.get("alpha", 1) * slope(n.args[1]),
    aten.sub: lambda n, slope: slope(n.args[0]) - n.kwargs.get("alpha", 1) * slope(n.args[1]),
    aten.mul: _product,
    aten.div: _product,
    aten.lerp: lambda n, slope: (
        slope(n.args[0]) * (1 - n.args[2]) + slope(n.args[1]) * n.args[2]
        if isinstance(n.args[2], int | float)
        else None
    ),
    **dict.fromkeys((aten.clone, aten.detach, aten.alias), lambda n, slope: slope(n.args[0])),
}


def _slope(program: Program, name: str) -> float | None:
    """The slope of a buffer's update, or None if fusion cannot keep its meaning."""
    graph, key = program.graph, Key("state", name)
    if name in program.trainable:
        return None
    if key not in graph.inputs:
        return 0.0
    affected = descendants([graph.inputs[key]])
    if any(node in affected for other, node in graph.outputs.items() if other != key):
        return None
    slopes: dict[Any, float] = {graph.inputs[key]: 1.0}
    for node in sorted(affected - set(slopes)):
        rule = _AFFINE.get(family_of(node))
        slope = rule(node, lambda argument: slopes.get(argument, 0.0)) if rule else None
        if slope is None:
            return None
        slopes[node] = slope
    slope = slopes.get(graph.outputs[key], 0.0)
    dtype = program.state[name].dtype
    exact = dtype.is_floating_point or slope == 0 or (slope == 1 and dtype != torch.bool)
    return slope if exact else None


def catch_up(old: Tensor, terms: Tensor, slope: float) -> Tensor:
    """Apply ``old = slope * old + term`` for each of ``terms`` in turn."""
    if slope == 0:
        return terms[-1]
    if slope == 1:
        return old + terms.sum(0)
    count = len(terms)
    weights = slope ** torch.arange(count - 1, -1, -1, device=terms.device, dtype=terms.dtype)
    return old * slope**count + (terms * weights.view(-1, *[1] * old.dim())).sum(0)


def _activation_bytes(program: Program, training: bool) -> int:
    """An estimate for one micro-batch. Without a backward pass, few activations live at once."""
    graph = program.graph
    shared = set(program.state) - set(program.written) - set(program.groups)
    varying = descendants(
        node
        for key, node in graph.inputs.items()
        if key not in graph.constants and not (key.kind == "state" and key.name in shared)
    )
    # A gradient rule may be evaluated for each lane, even for an operand that they all share.
    for node in graph.nodes:
        if namespace_of(node) == "tremula" and node not in varying:
            varying |= descendants([node])
    sizes = [new_bytes(node) + kept_inside(node, training) for node in varying]
    sizes += [value(n).numel() * value(n).itemsize for n in varying if n.op == "placeholder"]
    return max(sum(sizes) if training else min(sum(sizes), 4 * max(sizes, default=0)), 1)


def choose_fusion(program: Program, plan: Plan, on_cpu: bool, overlapping_stages: int) -> Fusion:
    """The widest fusion that keeps the meaning, fits the budget, and is worth having."""
    training = plan.optimizer is not None
    available = plan.accumulation if training else plan.micro_batches
    slopes = {name: _slope(program, name) for name in program.written}
    lane_bytes = _activation_bytes(program, training) * plan.replicas
    tuning = plan.tuning
    limits = [(available, f"that is all there are in one {'update' if training else 'call'}")]
    limits += [
        (1, f"each micro-batch reads what the one before wrote to {name}")
        for name, slope in slopes.items()
        if slope is None
    ]
    if program.host_functions:
        limits.append((1, "calls to the host must happen in micro-batch order"))
    if tuning.max_fusion is not None:
        limits.append((tuning.max_fusion, "the maximum is set to that"))
    limits.append(
        (
            tuning.fusion_budget_mb * _MB // lane_bytes,
            f"one takes about {lane_bytes / _MB:.1f} MB of a {tuning.fusion_budget_mb} MB budget",
        )
    )
    if on_cpu:
        weight_bytes = sum(spec.numel * 4 for spec in program.state.values())
        useful = max(_CPU_CACHE_BYTES, _CPU_ACTIVATIONS_PER_WEIGHT_BYTE * weight_bytes)
        limits.append((useful // lane_bytes, "more would only spill out of the CPU's caches"))
    if overlapping_stages > 1:
        filled = 2 * overlapping_stages - 1 if training else overlapping_stages
        limits.append((available // filled, "the pipeline needs enough pieces to fill it"))
    limit, reason = min(limits, key=lambda entry: entry[0])
    width = max(w for w in range(1, max(limit, 1) + 1) if available % w == 0)
    known = {name: slope for name, slope in slopes.items() if slope is not None}
    return Fusion(width, reason, known if width > 1 else {})
