"""Replaces PyTorch's random operators by hashes of the Program's ``RANDOM`` input."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from tremula._torch.functional import bind_arguments
from tremula._torch.retracing import retrace_some
from tremula._torch.tracing import active_tracer
from tremula.errors import CaptureError
from tremula.graph import Graph, Key, Spec, call, family_of, tensors_in, value
from tremula.ops import random_bits
from tremula.ops.random_bits import GRID
from tremula.program import RANDOM, Program, note

aten = torch.ops.aten


class _Draw:
    """Fresh random numbers for one operator's ``result``."""

    def __init__(self, streams: "itertools.count[int]", result: Tensor) -> None:
        self._streams, self.shape, self.dtype = streams, result.shape, result.dtype

    def uniform(self, shape: Sequence[int] | None = None) -> Tensor:
        seed = active_tracer().input(RANDOM, Spec((), torch.int64))
        key = random_bits.derive(seed, next(self._streams))
        return random_bits.uniform(key, self.shape if shape is None else shape)

    def exponential(self, shape: Sequence[int] | None = None) -> Tensor:
        return -torch.log(self.uniform(shape) * (1 - 2 * GRID) + GRID)

    def normal(self) -> Tensor:
        if self.dtype.is_complex:
            return torch.polar(self.exponential().sqrt(), 2 * math.pi * self.uniform())
        return (2 * self.exponential()).sqrt() * torch.cos(2 * math.pi * self.uniform())

    def integer(self, low: Any, high: Any) -> Tensor:
        if isinstance(high, int) and high - low >= 2**63:  # The size of the range is no int64.
            return 2 * self.integer(0, (high - low) // 2) + self.integer(0, 2) + low
        bits = ((self.uniform() / GRID).long() << 24) | (self.uniform() / GRID).long()
        if isinstance(high, int) and high - low > 2**48:
            bits = (bits << 15) | (self.uniform() * 2**15).long()
        return bits % (high - low) + low


def _uniform(draw: _Draw, a: dict[str, Any]) -> Tensor:
    low, high = a.get("from", 0), a.get("to", 1)

    def part() -> Tensor:
        return low + (high - low) * draw.uniform() if "to" in a else draw.uniform()

    if draw.dtype.is_complex:
        return torch.complex(part(), part())
    x = part().to(draw.dtype)
    return x.masked_fill(x >= high, low) if x.itemsize < 4 else x  # Rounding may reach ``high``.


def _normal(draw: _Draw, a: dict[str, Any]) -> Tensor:
    in_both_parts = draw.dtype.is_complex and not isinstance(a["mean"], Tensor)  # As in PyTorch.
    return draw.normal() * a["std"] + (a["mean"] * (1 + 1j) if in_both_parts else a["mean"])


def _dropout(draw: _Draw, a: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if a["train"] is False:
        return a["input"], torch.ones_like(a["input"], dtype=torch.bool)
    keep = draw.uniform() >= a["p"]
    return a["input"] * keep * (0.0 if a["p"] == 1 else 1 / (1 - a["p"])), keep


def _multinomial(draw: _Draw, a: dict[str, Any]) -> Tensor:
    """The largest of ``weight / exponential`` is a draw in proportion to the weights."""
    weights, count = a["self"], a["num_samples"]
    if not a["replacement"]:
        return (weights / draw.exponential(weights.shape)).topk(count).indices
    edges = weights.float().cumsum(-1)
    points = draw.uniform() * edges[..., -1:]
    return torch.searchsorted(edges, points, right=True).clamp(max=weights.shape[-1] - 1)


def _rrelu(draw: _Draw, a: dict[str, Any]) -> tuple[Tensor, Tensor]:
    x, low, high = a["self"], a["lower"], a["upper"]
    slope = low + (high - low) * draw.uniform() if a["training"] else (low + high) / 2
    noise = torch.where(x > 0, 1.0, slope).to(x.dtype)
    return x * noise, noise


def _random(draw: _Draw, a: dict[str, Any]) -> Tensor:
    dtype = a["self"].dtype
    if a.get("to") is not None:
        return draw.integer(a.get("from", 0), a["to"])
    if dtype == torch.bool:
        return draw.integer(0, 2)
    largest = 2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max
    return draw.integer(a.get("from", 0), int(largest) + 1)


_RULES: dict[Any, Callable[[_Draw, dict[str, Any]], Any]] = {
    **dict.fromkeys((aten.rand, aten.rand_like, aten.uniform), _uniform),
    **dict.fromkeys((aten.randn, aten.randn_like), lambda draw, a: draw.normal()),
    **dict.fromkeys((aten.normal, aten.normal_functional), _normal),
    aten.log_normal: lambda draw, a: (draw.normal() * a["std"] + a["mean"]).exp(),
    aten.exponential: lambda draw, a: draw.exponential() / a["lambd"],
    aten.geometric: lambda draw, a: (draw.exponential() / -math.log1p(-a["p"])).ceil(),
    aten.cauchy: lambda draw, a: (
        a["median"] + a["sigma"] * torch.tan(math.pi * (draw.uniform() - 0.5))
    ),
    aten.bernoulli: lambda draw, a: draw.uniform() < a.get("p", a["self"]),
    aten.randint: lambda draw, a: draw.integer(a.get("low", 0), a["high"]),
    aten.randint_like: lambda draw, a: draw.integer(a.get("low", 0), a["high"]),
    aten.random: _random,
    aten.randperm: lambda draw, a: draw.integer(0, 2**48).argsort(),
    aten.multinomial: _multinomial,
    aten.native_dropout: _dropout,
    aten.rrelu_with_noise_functional: _rrelu,
}


def _parameter_check(op: Any, a: dict[str, Any]) -> tuple[Tensor, str] | None:
    """What must hold of a distribution whose parameters are tensors, and the error otherwise."""
    if op is aten.multinomial:
        weights = a["self"]
        return ((weights >= 0) & (weights < math.inf)).all() & (weights > 0).any(-1).all(), (
            "The weights of multinomial are not a distribution: they must be finite, not "
            "negative, and not all zero. Check what they are computed from."
        )
    if op is aten.bernoulli and isinstance(p := a.get("p", a["self"]), Tensor):
        message = "A probability of bernoulli is not between 0 and 1. Apply a sigmoid to scores."
        return ((p >= 0) & (p <= 1)).all(), message
    if op is aten.normal and isinstance(a["std"], Tensor):
        message = "A standard deviation of normal is negative or NaN. Check its data."
        return (a["std"] >= 0).all(), message
    return None


def _is_random(node: fx.Node) -> bool:
    return random_bits.is_random(node.target)


def own_random_numbers(program: Program) -> Program:
    streams = itertools.count()
    assumptions: dict[Key, Tensor] = {}

    def apply(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _is_random(node):
            return call(node, args, kwargs)
        family = family_of(node)
        rule = _RULES.get(family)
        if rule is None:
            raise CaptureError(
                f"The random operator {node.target} is not supported. Build the distribution "
                "from torch.rand() or torch.randn(), or pass samples in as an input.",
                note(node).source,
            )
        expected = next(tensors_in(value(node)))
        arguments = bind_arguments(node.target, args, kwargs)
        if check := _parameter_check(family, arguments):
            assumptions[Key("assumption", (node.name, check[1]))] = check[0]
        result = rule(_Draw(streams, expected), arguments)
        return result if isinstance(result, tuple) else result.to(expected.dtype)

    def transform(graph: Graph, extra: Callable[[], dict[Key, Tensor]] = dict) -> Graph:
        draws = any(map(_is_random, graph.nodes))
        return retrace_some(graph, _is_random, apply, extra) if draws else graph

    graph = transform(program.graph, lambda: assumptions)
    return replace(program, graph=graph, gradient_rules=(*map(transform, program.gradient_rules),))
