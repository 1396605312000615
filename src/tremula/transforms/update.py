"""Traces what happens to gradients: accumulation, reduction, clipping and the optimiser."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula import optim
from tremula.graph import Key
from tremula.ops import exchange
from tremula.optim.common import Operands, Step
from tremula.plan import Gradients as NoUpdate
from tremula.plan import Grouping, Optimizer, Reduction
from tremula.transforms import shard
from tremula.transforms.checks import PASSED
from tremula.transforms.layout import DYNAMIC_SCALE, GRADIENT_NORM, PROGRESS, Layout
from tremula.transforms.repeats import FEWEST_COPIES
from tremula.transforms.routine import Builder

GRADIENT_CHECK = Key("check", "gradients")
_GROWTH_INTERVAL = 200
_SCALE_LIMITS = (2.0**-24, 2.0**15)
Gradients = Mapping[str, Tensor | None]


def _optimizer(layout: Layout) -> Optimizer:
    assert layout.plan.optimizer is not None
    return layout.plan.optimizer


def accumulate(builder: Builder, segment: int, gradients: Mapping[str, Tensor]) -> None:
    layout, plan = builder.layout, builder.layout.plan
    stage = layout.segments[segment].stage
    keys = {name: Key("accumulator", (name, stage)) for name in gradients}
    early = {n: g for n, g in gradients.items() if layout.accumulators[n]}
    early = {n: g for n, g in early.items() if layout.slots[keys[n]].sharded}
    shards = shard.reduce(early, layout.parts)
    for name, gradient in {**gradients, **shards}.items():
        key = keys[name]
        if not layout.accumulators[name]:
            key, gain = Key("optimizer", (name, "velocity")), builder.coefficients(name)["gain"]
            total = torch.addcmul(builder.load_wide(key), gradient, gain)
        elif plan.reduction is Reduction.RUNNING_MEAN:
            total, share = builder.load_wide(key), builder.load(PROGRESS)
            # A stage may add to a shared weight several times in a chunk, but fades it once.
            later = [s for s in layout.segments[segment + 1 :] if s.stage == stage]
            if not any(Key("state", name) in s.differentiated for s in later):
                total = total * (1 - share)
            total = torch.addcmul(total, gradient, share / layout.lanes.count)
        else:
            total = builder.load_wide(key) + gradient
        builder.store_rounded(key, total)


def accumulated(builder: Builder, names: Sequence[str]) -> dict[str, Tensor | None]:
    """The reduced gradients, from the accumulators."""
    layout, plan = builder.layout, builder.layout.plan
    local, reduced = {}, {}
    for name in names:
        if keys := layout.accumulators[name]:
            total = sum(map(builder.load_wide, keys[1:]), builder.load_wide(keys[0]))
            if plan.reduction is Reduction.RUNNING_MEAN:
                total = total * (plan.accumulation * plan.replicas)
            if layout.slots[keys[0]].sharded:
                reduced[name] = total
            else:
                local[name] = total
    return {**dict.fromkeys(names), **reduced, **shard.reduce(local, layout.parts)}


def _clear_accumulators(builder: Builder, names: Sequence[str]) -> None:
    for name in names:
        for key in builder.layout.accumulators.get(name, ()):
            builder.store(key, torch.zeros_like(builder.load(key)))


def _operands(builder: Builder, name: str, gradient: Tensor | None) -> Operands:
    layout, key = builder.layout, Key("state", name)
    rule, group = _optimizer(layout).rule, layout.group(name)
    weight = builder.load_wide(key)
    if not layout.slots[key].sharded:
        weight = layout.parts[name].shard_of(weight)
    state = {
        slot: builder.load_wide(Key("optimizer", (name, slot)))
        for slot in optim.implementation(rule).slots(rule, group)
    }
    return Operands(group, weight, gradient, state, builder.coefficients(name))


def measure_count(layout: Layout) -> int:
    """How many sums over all weights an update needs before it can start."""
    optimizer = _optimizer(layout)
    checks = optimizer.automatic_loss_scaling or layout.plan.check_floats
    return len(optimizer.clips) + (optimizer.headroom is not None) + checks


def measure(builder: Builder, gradients: Gradients) -> Tensor | None:
    """Each clip's squared norm; how many more gradients are large than the headroom allows; and
    a number that is NaN if any gradient is not finite."""
    layout, optimizer = builder.layout, _optimizer(builder.layout)
    if not (count := measure_count(layout)):
        return None
    rule = optim.implementation(optimizer.rule)
    zero = torch.zeros((), device=builder.tracer.device)
    by_pieces = {1: [zero] * count}
    for name, gradient in gradients.items():
        totals = by_pieces.setdefault(layout.parts[name].pieces, [zero] * count)
        clipped = rule.clipped(optimizer.rule, _operands(builder, name, gradient))
        for index, clip in enumerate(optimizer.clips):
            if clip.weights is None or name in clip.weights:
                totals[index] = totals[index] + clipped.square().sum().float()
        if (headroom := optimizer.headroom) and gradient is not None:
            terms = layout.plan.accumulation * layout.plan.total_replicas
            large = gradient.abs() * builder.load(DYNAMIC_SCALE)[0] > headroom.edge * terms
            totals[-2] = totals[-2] + large.sum() - headroom.share * gradient.numel()
        if count > len(optimizer.clips):
            totals[-1] = totals[-1] + (clipped * 0).sum().float()
    measures, ranks = torch.stack(by_pieces.pop(1)), layout.plan.processes
    # A piece that several ranks have must count once.
    if shares := [torch.stack(sums) * (pieces / ranks) for pieces, sums in by_pieces.items()]:
        measures = measures + exchange.all_reduce(sum(shares[1:], shares[0]), Grouping(ranks))
    return measures


def _clip_factor(layout: Layout, name: str, factors: Sequence[Tensor]) -> Tensor | None:
    result = None
    for clip, factor in zip(_optimizer(layout).clips, factors, strict=True):
        if clip.weights is None or name in clip.weights:
            result = factor if result is None else result * factor
    return result


def _trust_ratios(
    layout: Layout, operands: Mapping[str, Operands], steps: Mapping[str, Step]
) -> dict[str, Tensor]:
    squares = {}
    for name, step in steps.items():
        if step.trust is not None:
            pair = (operands[name].weight.square(), step.direction.square())
            if name in layout.program.groups:  # Each group's weight has its own norm.
                shape = (-1, *[1] * (step.direction.dim() - 1))
                squares[name] = [x.reshape(len(x), -1).sum(1).view(shape) for x in pair]
            else:
                squares[name] = [x.sum() for x in pair]
    partial = {n: torch.stack(pair) for n, pair in squares.items() if layout.parts[n].sharded}
    squares |= {name: [*x.unbind()] for name, x in shard.add_up(partial, layout.parts).items()}
    return {
        name: trust(weight.sqrt(), direction.sqrt())
        for name, (weight, direction) in squares.items()
        if (trust := steps[name].trust) is not None
    }


def apply(builder: Builder, gradients: Gradients, measures: Tensor | None) -> None:
    """Update the weights that ``gradients`` names, and their optimiser state."""
    layout, optimizer = builder.layout, _optimizer(builder.layout)
    factors, finite = [], None
    if measures is not None:
        norms = measures.sqrt()
        for index, clip in enumerate(optimizer.clips):
            norm = norms[index] + clip.eps if clip.eps else norms[index]
            factors.append(torch.where(norm > clip.limit, clip.limit / norm, 1.0))
        if GRADIENT_NORM in layout.slots:
            builder.store(GRADIENT_NORM, norms[0])
        finite = measures[-1] == 0 if optimizer.automatic_loss_scaling else None

    clips = {name: _clip_factor(layout, name, factors) for name in gradients}
    kinds = {name: _kind(layout, name) for name in gradients if not layout.parts[name].sharded}
    counts = Counter(kinds.values())
    for name, kind in kinds.items():

        def step(inner: Builder, gradient: Any, clip: Any, finite: Any, name: str = name) -> None:
            _step(inner, {name: gradient}, {name: clip}, finite)

        if counts[kind] >= FEWEST_COPIES:
            builder.alike(name, kind, step, gradients[name], clips[name], finite)
        else:
            step(builder, gradients[name], clips[name], finite)
    _step(builder, {name: g for name, g in gradients.items() if name not in kinds}, clips, finite)


def _kind(layout: Layout, name: str) -> Hashable:
    """Equal for weights whose updates are the same function."""
    stages = tuple(key.name[1] for key in layout.accumulators.get(name, ()))
    stream = name if layout.plan.stochastic_rounding else None
    rule = _optimizer(layout).rule
    state = optim.implementation(rule).slots(rule, layout.group(name))
    keys = [Key("state", name), *(Key("optimizer", (name, slot)) for slot in state)]
    specs = tuple(layout.slots[key].spec for key in keys)
    return specs, layout.group_index[name], name in layout.program.groups, stages, stream


def _step(
    builder: Builder,
    gradients: Gradients,
    clips: Mapping[str, Tensor | None],
    finite: Tensor | None,
) -> None:
    """Sharded weights come together, so that they can share their collectives."""
    layout, optimizer = builder.layout, _optimizer(builder.layout)
    rule = optim.implementation(optimizer.rule)

    def unless_skipped(new: Tensor, old: Tensor) -> Tensor:
        return new if finite is None else torch.where(finite, new, old)

    operands = {name: _operands(builder, name, g) for name, g in gradients.items()}
    steps = {name: rule.step(optimizer.rule, operands[name], clips[name]) for name in gradients}
    if isinstance(optimizer.rule, NoUpdate):
        for name, step in steps.items():
            builder.store(Key("gradient", name), step.direction)
        _clear_accumulators(builder, list(steps))
        return
    ratios = _trust_ratios(layout, operands, steps)
    shards = {}
    for name, step in steps.items():
        key, old = Key("state", name), operands[name]
        rate = old.coefficients["rate"]
        rate = rate * ratios[name] if name in ratios else rate
        weight = unless_skipped(torch.addcmul(old.weight, step.direction, rate), old.weight)
        state = step.afterwards(weight) if step.afterwards else step.state
        for slot, new in state.items():
            new = unless_skipped(new, old.state[slot])
            builder.store_rounded(Key("optimizer", (name, slot)), new)
        if layout.parts[name].sharded and not layout.slots[key].sharded:
            shards[name] = builder.rounded(key, weight)
        else:
            builder.store_rounded(key, weight)
        _clear_accumulators(builder, [name])
    for name, weight in shard.gather(shards, layout.parts).items():
        builder.store(Key("state", name), weight)


def conclude(builder: Builder, measures: Tensor | None) -> None:
    """After the last weight: adjust the automatic loss scale, or report bad gradients."""
    if measures is None:
        return
    finite = measures[-1] == 0
    if DYNAMIC_SCALE in builder.layout.slots:
        factor, streak = builder.load(DYNAMIC_SCALE).unbind()
        headroom = _optimizer(builder.layout).headroom
        period = headroom.period if headroom else _GROWTH_INTERVAL
        # An overflow costs an update, so the scale rests after one, however short the period.
        streak = torch.where(finite, streak + 1, float(min(period - _GROWTH_INTERVAL, 0)))
        due = streak >= period
        change = torch.where(measures[-2] > 0, 0.5, 2.0) if headroom else 2.0
        factor = factor * torch.where(finite, torch.where(due, change, 1.0), 0.5)
        new = [factor.clamp(*_SCALE_LIMITS), torch.where(due, 0.0, streak)]
        builder.store(DYNAMIC_SCALE, torch.stack(new))
    elif GRADIENT_CHECK in builder.layout.slots:
        failed = torch.where(finite, PASSED, 0)
        builder.store(GRADIENT_CHECK, torch.maximum(builder.load(GRADIENT_CHECK), failed))
