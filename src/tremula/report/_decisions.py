"""The plan, and what the engine made of it, in words."""

import torch

from tremula.plan import Location, Plan
from tremula.runtime.summary import Summary
from tremula.transforms.step import Step

Row = tuple[str, ...]


def _words(choice: object) -> str:
    return str(getattr(choice, "name", choice)).lower().replace("_", " ")


def _location(location: Location) -> str:
    text = "off chip" if location.off_chip else "on chip"
    return f"{text}, sharded across processes" if location.sharded else text


def plan_rows(step: Step, summary: Summary) -> list[Row]:
    plan, program = step.layout.plan, step.layout.program
    inputs = [f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in program.inputs]
    rows = {
        "One micro-batch": ", ".join(inputs) or "no inputs",
        "Device iterations": plan.iterations,
        "Gradient accumulation": plan.accumulation,
        "Replicas in this process": plan.replicas,
        "Processes": plan.processes,
        "Strategy": _words(plan.strategy),
        "Devices": ", ".join(dict.fromkeys(summary.devices)),
        "CPU threads": torch.get_num_threads(),
        "Weights": _location(plan.weight_location),
    }
    if plan.optimizer is not None:
        rule = plan.optimizer.rule
        rows |= {
            "Optimiser": getattr(rule, "variant", type(rule).__name__).lower(),
            "Gradient reduction": _words(plan.reduction),
            "Optimiser state": _location(plan.optimizer_location),
            "Accumulators": _location(plan.accumulator_location),
            "Activations": _location(plan.activation_location),
            "Recomputed segments": f"{summary.recomputed_segments} of {summary.segments}",
            "Stochastic rounding": "on" if plan.stochastic_rounding else "off",
            "Automatic loss scaling": "on" if plan.optimizer.automatic_loss_scaling else "off",
        }
    return [(name, str(setting)) for name, setting in rows.items()]


def fusion_rows(step: Step, summary: Summary) -> list[Row]:
    """Each is what could be fused, whether it was, and why."""
    plan, fusion = step.layout.plan, step.fusion
    limit = f"{'No more' if fusion.width > 1 else 'One at a time'}, because {fusion.reason}."
    width = f"{fusion.width} at once" if fusion.width > 1 else "no"
    rows: list[Row] = [("Micro-batches", width, limit)]
    if plan.replicas > 1:
        rows.append(("Replicas", f"{plan.replicas} at once", "They are in one process."))
    if len(step.stages) > 1 or len(step.layout.program.blocks) > 1:
        rows.append(("Stages", *_stages(step)))
    if plan.optimizer is not None:
        rows.append(("Optimiser with backward pass", *_update(step)))
    return [*rows, ("Kernels", *_kernels(plan, summary)), ("Operators", *_operators(plan, summary))]


def _kernels(plan: Plan, summary: Summary) -> Row:
    if summary.kernels:
        rows = ", ".join(f"{name} ({count})" for name, count in sorted(summary.kernels.items()))
        return "yes", f"These rows ran, in so many places each: {rows}."
    if not plan.tuning.kernels:
        return "no", "Tremula's kernels are turned off."
    return "no", "No row would gain here, or none can be built. See also: tremula doctor."


def _stages(step: Step) -> Row:
    if len(step.stages) == 1:
        return "yes", "They share one real device. Set TREMULA_MERGE_STAGES=0 to time each."
    if len(set(step.layout.devices)) > 1:
        return "no", "They are on different real devices."
    if not step.layout.plan.tuning.merge_stages:
        return "no", "Merging stages is turned off."
    return "no", "Recomputation and off-chip tensors save memory only if the cuts stay."


def _update(step: Step) -> Row:
    if not step.updates:
        return "yes", "Gradients go straight to the optimiser."
    if len(step.layout.segments) > 1:
        return "no", f"The model runs in {len(step.layout.segments)} segments."
    if step.fusion.width < step.layout.plan.accumulation:
        return "no", "An update's micro-batches do not all run at once."
    return "no", "Off-chip state streams through the update in pieces."


def _operators(plan: Plan, summary: Summary) -> Row:
    if summary.backend == "inductor":
        return "yes", "Inductor compiled the step."
    if plan.tuning.backend == "direct":
        return "no", "The back end is set to direct."
    if not summary.compiling_gains and plan.tuning.backend != "inductor":
        return "no", "Compiling would gain little: nearly all of the time is in kernels."
    if summary.compile_seconds:
        return "no", "Compiling failed, and a warning said why. See also: tremula doctor."
    if plan.tuning.backend == "inductor":
        return "not yet", "The first call compiles the step."
    return "not yet", "The step is compiled once enough work has run to repay that, or on request."
