"""Applies the transforms, in the one order that works."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from tremula._torch.tracing import collector_paused
from tremula.cache import Cache, folder_for
from tremula.graph import Graph, Key, Spec
from tremula.kernels import arena
from tremula.kernels.builds import require, with_builds_aside
from tremula.kernels.elementwise import passes as elementwise
from tremula.plan import Plan, Strategy, Tuning
from tremula.program import Program
from tremula.transforms import shard, update
from tremula.transforms.autodiff import Crossing, SegmentPass
from tremula.transforms.calls import Passes
from tremula.transforms.checks import Check, add_checks, hoist_checks
from tremula.transforms.coefficients import Coefficients
from tremula.transforms.cut import Segment, cut
from tremula.transforms.fuse import Fusion, choose_fusion
from tremula.transforms.ignored import zero_ignored_rows
from tremula.transforms.layout import CHUNK_ROUNDING, UPDATE_ROUNDING, Given, Layout
from tremula.transforms.narrow import skip_unread_rows
from tremula.transforms.nesting import nest
from tremula.transforms.precision import compute_half_in_float
from tremula.transforms.random import own_random_numbers
from tremula.transforms.recompute import split_passes
from tremula.transforms.routine import Builder, Routine, chooser_for
from tremula.transforms.schedule import Action, Actions, Run
from tremula.transforms.scheduling import schedule
from tremula.transforms.split import Splitter
from tremula.transforms.step import Stage, Step, Work

_OFF_CHIP_PIECES = 8
"""Off-chip state streams through the update in about this many pieces."""


@collector_paused()
def build_step(
    program: Program,
    plan: Plan,
    devices: Sequence[torch.device],
    coefficients: Coefficients | None,
    given: Given,
) -> Step:
    """``devices`` has the real device of each of one replica's virtual IPUs."""

    def trace() -> Step:
        _foresee_libraries([program.graph] if devices[0].type == "cpu" else [], plan.tuning)
        step = _transform(program, plan, devices, coefficients, given)
        _foresee_libraries(step.graphs_on_cpu(), plan.tuning)
        return step

    return with_builds_aside(trace)


def _foresee_libraries(graphs: Sequence[Graph], tuning: Tuning) -> None:
    """Nothing asks for these two until the first call, when each would be built alone."""
    if arena.is_worthwhile(graphs):
        fuses = tuning.kernels and tuning.backend != "inductor"
        require([*[elementwise.LIBRARY] * fuses, arena.LIBRARY], Cache(folder_for(tuning)))


def _transform(
    program: Program,
    plan: Plan,
    devices: Sequence[torch.device],
    coefficients: Coefficients | None,
    given: Given,
) -> Step:
    on_cpu = all(device.type == "cpu" for device in devices)
    # First, so that later transforms meet only deterministic operators, which they may
    # vectorise or repeat.
    program = own_random_numbers(program)
    if on_cpu:
        program = compute_half_in_float(program)
    # After precision, so that floating-point checks see what is really computed.
    program, checks = add_checks(program, plan.check_floats)
    program, early_checks = hoist_checks(program)
    # After the checks, which must see every row that PyTorch would.
    if plan.tuning.kernels:
        program = skip_unread_rows(program)
        program = zero_ignored_rows(program) if on_cpu else program
    # Now that no transform needs to look inside them, loops and branches become single nodes.
    program = program.transformed(nest)
    # Before autodiff, so that no backward node has to inherit a stage.
    segments = cut(program, plan, _keeps_stages(program, plan, devices))
    overlap = plan.strategy is Strategy.PIPELINED and _may_overlap(program, segments)
    # Before autodiff too: one backward pass of all lanes makes no per-lane weight gradients.
    fusion = choose_fusion(program, plan, on_cpu, segments[-1].stage + 1 if overlap else 1)
    layout = Layout(program, plan, segments, devices, fusion.width, given)
    named_checks = {Key("check", number): check for number, check in enumerate(checks)}
    whole_step = False
    if coefficients is not None:
        layout.add_optimizer(coefficients)
        if plan.check_floats:
            layout.add(update.GRADIENT_CHECK, Spec((), torch.int64))
            named_checks[update.GRADIENT_CHECK] = Check(
                "Floating point exception: a gradient is NaN or infinite. Lower the loss scale, "
                "or look for a root or a logarithm of zero.",
                None,
            )
        whole_step = len(segments) == 1 and fusion.width == plan.accumulation
        whole_step &= not any(slot.off_chip for slot in layout.slots.values())
        if not whole_step:
            layout.add_accumulators()
    splitter = Splitter(layout)
    stages = _trace_stages(layout, splitter, fusion, whole_step)
    updates = (
        _trace_updates(layout, splitter) if coefficients is not None and not whole_step else ()
    )
    input_check = _trace_input_check(layout, early_checks) if early_checks.outputs else ()
    return schedule(Work(layout, fusion, stages, overlap, updates), input_check, named_checks)


def _keeps_stages(program: Program, plan: Plan, devices: Sequence[torch.device]) -> bool:
    """Stages on one device run faster as one graph, unless cuts between them save memory."""
    spread = any(devices[block.ipu] != devices[0] for block in program.blocks)
    saves_memory = (
        plan.recompute or plan.weight_location.off_chip or plan.activation_location.off_chip
    )
    return spread or saves_memory or not plan.tuning.merge_stages


def _may_overlap(program: Program, segments: Sequence[Segment]) -> bool:
    """Not if a stage would read a buffer before another has written the last chunk's value."""
    for name in program.written:
        key = Key("state", name)
        if len({s.stage for s in segments if key in s.graph.inputs or key in s.graph.outputs}) > 1:
            return False
    return segments[-1].stage > 0


def _trace_stages(
    layout: Layout, splitter: Splitter, fusion: Fusion, whole_step: bool
) -> tuple[Stage, ...]:
    segments, training = layout.segments, layout.plan.optimizer is not None
    forward: list[list[Action]] = [[] for _ in range(segments[-1].stage + 1)]
    backward: list[list[Action]] = [[] for _ in forward]
    crossings: dict[Key, Crossing] = {}
    traced: dict[Hashable, Passes] = {}
    for index, (segment, device) in enumerate(zip(segments, layout.devices, strict=True)):
        builder = Builder(layout, device, UPDATE_ROUNDING if whole_step else CHUNK_ROUNDING)
        tracer = builder.tracer
        passes = SegmentPass(builder, index, fusion.slopes, crossings, traced)
        with tracer.active(gradients=training):
            passes.forward()
            forward_outputs = list(builder.outputs)
            gradients = passes.backward() if training else {}
        with tracer.active(gradients=False):
            if whole_step:
                reduced = shard.reduce(gradients, layout.parts)
                measures = update.measure(builder, reduced)
                update.apply(builder, reduced, measures)
                update.conclude(builder, measures)
            else:
                update.accumulate(builder, index, gradients)
        if not training or segment is segments[-1]:
            name = "step" if whole_step else f"segment {index}"
            forward[segment.stage] += splitter.split(name, builder.graph(), builder.chooser)
            continue
        early, late = split_passes(builder.graph(), forward_outputs, segment.recompute, index)
        forward[segment.stage] += splitter.split(f"forward {index}", early, builder.chooser)
        chooser = chooser_for(layout, device)
        backward[segment.stage][:0] = splitter.split(f"backward {index}", late, chooser)
    return tuple(Stage(tuple(f), tuple(b)) for f, b in zip(forward, backward, strict=True))


def _update_pieces(layout: Layout) -> list[tuple[torch.device, list[str]]]:
    """The weights that are updated together: those of one device, and few if off chip."""
    names = layout.program.trainable
    streamed = any(slot.off_chip for slot in layout.slots.values())
    limit = sum(layout.whole[name].numel for name in names) / (_OFF_CHIP_PIECES if streamed else 1)
    pieces: list[tuple[torch.device, list[str]]] = []
    for device in dict.fromkeys(layout.devices):
        size = float("inf")
        for name in names:
            if layout.slots[Key("state", name)].device == device:
                size += layout.whole[name].numel
                if size > limit:
                    pieces.append((device, []))
                    size = layout.whole[name].numel
                pieces[-1][1].append(name)
    return pieces


def _trace_updates(layout: Layout, splitter: Splitter) -> Actions:
    pieces = _update_pieces(layout)
    actions: list[Action] = []
    # A norm over all weights is needed before any piece starts. Measuring reduces the
    # gradients a second time, rather than keep a second copy of them.
    measured = []
    if len(pieces) > 1 and (count := update.measure_count(layout)):
        for index, (device, names) in enumerate(pieces):
            measured.append(Key("measures", index))
            layout.add(measured[-1], Spec((count,), torch.float32))
            builder = Builder(layout, device, UPDATE_ROUNDING)
            with builder.tracer.active(gradients=False):
                measures = update.measure(builder, update.accumulated(builder, names))
                assert measures is not None
                builder.store(measured[-1], measures)
            actions += splitter.split(f"measure {index}", builder.graph(), builder.chooser)
    for index, (device, names) in enumerate(pieces):
        builder = Builder(layout, device, UPDATE_ROUNDING)
        with builder.tracer.active(gradients=False):
            gradients = update.accumulated(builder, names)
            if measured:
                measures = torch.stack([builder.load(key) for key in measured]).sum(0)
            else:
                measures = update.measure(builder, gradients)
            update.apply(builder, gradients, measures)
            if index == len(pieces) - 1:
                update.conclude(builder, measures)
        actions += splitter.split(f"update {index}", builder.graph(), builder.chooser)
    return tuple(actions)


def _trace_input_check(layout: Layout, graph: Graph) -> Actions:
    """One routine for all of a call's micro-batches, taken as one chunk."""
    program = replace(layout.program, graph=graph, gradient_outputs={})
    segment = Segment(graph, 0, 0, False, frozenset())
    plan = layout.plan
    wide = Layout(program, plan, [segment], layout.devices, plan.micro_batches, layout.given)
    wide.slots |= {key: slot for key, slot in layout.slots.items() if key.kind == "state"}
    layout.slots |= {key: wide.slots[key] for key in graph.outputs}
    builder = Builder(wide, layout.devices[0], CHUNK_ROUNDING)
    with builder.tracer.active(gradients=False):
        SegmentPass(builder, 0, {}, {}, {}).forward()
    return (Run(Routine.of("input check", builder.graph(), builder.chooser, wide)),)
