"""What each anchor names, and how its values are thinned to its return type."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from popart import _names as names
from popart._data_flow import AnchorReturnType, DataFlow
from popart._enums import AnchorReturnTypeId as Returns
from popart._errors import popart_exception
from popart._session.model import Model
from tremula.onnx import Graph, Value
from tremula.plan import Keep, Output

_KEEP = {Returns.Final: Keep.FINAL, Returns.Sum: Keep.SUM}
_MOST_LISTED = 5


def _sgd_rate(hyper: dict[str, float]) -> np.float32:
    return np.float32(hyper["lr"]) * np.float32(1 - hyper.get("dampening", 0))


FINAL_LOSS_SCALE = "finalLossScale"
SCALARS: dict[str, Callable[[dict[str, float], np.float32], np.float32]] = {
    FINAL_LOSS_SCALE: lambda hyper, scale: scale,
    names.LOSS_SCALING + "FLOAT": lambda hyper, scale: scale,
    names.LOSS_SCALING + "FLOAT16": lambda hyper, scale: scale,
    names.reservedDefaultScaledLearningRate0Prefix() + "FLOAT": (
        lambda hyper, scale: _sgd_rate(hyper) / scale
    ),
    names.reservedDefaultWeightDecayScaleFactor0Prefix() + "FLOAT": (
        lambda hyper, scale: 1 - _sgd_rate(hyper) * np.float32(hyper["weight_decay"])
    ),
}
"""The optimiser's scalars, from the default hyper-parameters and the loss scale."""


@dataclass(frozen=True)
class Anchor:
    name: str
    returns: AnchorReturnType
    kind: str
    """One of:

    - ``tensor`` or ``gradient``: an output of the Program;
    - ``accumulated``: the gradient so far in one weight update;
    - ``updated``: a weight, or the optimiser's state, read after each update;
    - ``scalar``: one of ``SCALARS``.
    """
    subject: str

    @property
    def output(self) -> Output:
        """What the engine keeps of the Program's output."""
        keep = _KEEP.get(self.returns.id(), Keep.ALL)
        return Output(Keep.ALL if self.kind == "accumulated" else keep)

    @property
    def period(self) -> int:
        """As in the SDK, it counts micro-batches."""
        return self.returns.rp() if self.returns.id() is Returns.EveryN else 1

    def axes(self, batches: int, accumulation: int, replicas: int) -> tuple[int, int, int]:
        if self.returns.id() in _KEEP:
            return 1, 1, replicas
        return batches // self.period, accumulation, replicas

    @property
    def needs_each_batch(self) -> bool:
        """Whether the host must look at the engine's state between the batches of a run."""
        if self.kind == "updated":
            return self.returns.id() is not Returns.Final
        return self.name == FINAL_LOSS_SCALE

    def kept(self, every: Tensor) -> Tensor:
        """What the engine would keep of ``[batches, accumulation, replicas, ...]`` values."""
        match self.returns.id():
            case Returns.Final:
                return every[-1, -1]
            case Returns.Sum:
                return every.sum((0, 1), dtype=every.dtype)
        return every

    def due(self, kept: Tensor, call: int, calls: int) -> Tensor:
        """The ``[micro-batches, replicas, ...]`` that the host gets after one of a run's calls."""
        if self.returns.id() in _KEEP:
            return kept[None][: 1 if call == calls - 1 else 0]
        flat = kept.flatten(0, 1)
        return flat[(-1 - call * len(flat)) % self.period :: self.period]


def accumulated(gradients: Tensor, running_mean: bool) -> Tensor:
    """The accumulator after each micro-batch, from ``[batches, accumulation, ...]`` gradients."""
    totals = gradients.cumsum(1)
    counts = torch.arange(1, totals.shape[1] + 1).view(-1, *[1] * (totals.dim() - 2))
    return totals / counts if running_mean else totals


def resolve(flow: DataFlow, model: Model, accumulation: int) -> list[Anchor]:
    if not model.training and not flow.nAnchors():
        raise popart_exception("User must specify an anchor tensor when doing inference.")
    anchors = []
    for name in flow.anchors():
        meaning = next(_meanings(name, model, accumulation), None)
        if meaning is None:
            raise unknown(name, model)
        anchors.append(Anchor(name, flow.art(name), *meaning))
    return anchors


def leading_to(graph: Graph, loss: str) -> set[Value]:
    """The values that the backward pass reaches."""
    reached = {graph.named[loss]}
    for step in reversed(graph.steps):
        if step.node.op_type != "Detach" and reached.intersection(step.outputs):
            reached.update(x for x in step.operands() if x.dtype.is_floating_point)
    return reached


def check_gradients(gradients: Iterable[Anchor], graph: Graph, loss: str) -> None:
    """Refuse those that the backward pass does not reach."""
    reached = leading_to(graph, loss)
    for anchor in gradients:
        if graph.named[anchor.subject] not in reached:
            raise popart_exception(
                f"Anchor tensor `{anchor.name}' not in Ir Tensors. `{anchor.subject}' does not "
                "lead to the loss by way of floating-point tensors, or of integer sums, products "
                "and views alone, so it has no gradient."
            )


def _meanings(name: str, model: Model, accumulation: int) -> Iterator[tuple[str, str]]:
    """The kinds and subjects that a name could have, the likeliest first."""

    def after(prefix: str) -> str:
        return name.removeprefix(prefix) if name.startswith(prefix) else ""

    if model.training:
        if name in SCALARS and name not in model.tensors:
            yield "scalar", name
        if any(after(prefix) in model.initializers for prefix in (*names.STATE, names.STEP)):
            yield "updated", name
        if after(names.UPDATED) in model.initializers:
            yield "updated", after(names.UPDATED)
        # The SDK sends a weight to the host after the update, unless gradients accumulate.
        if accumulation == 1 and model.is_weight(name):
            yield "updated", name
    if name in model.tensors:
        yield "tensor", name
    if model.training:
        for prefix, kind in ((names.GRADIENT, "gradient"), (names.RESTORED, "tensor")):
            if after(prefix) in model.tensors:
                yield kind, after(prefix)
        if after(names.ACCUMULATOR) in model.initializers:
            yield "accumulated", after(names.ACCUMULATOR)


def unknown(name: str, model: Model) -> popart_exception:
    if name.startswith(names.GRADIENT) and not model.training:
        advice = "Only a TrainingSession has gradients."
    else:
        close = difflib.get_close_matches(name, model.tensors, _MOST_LISTED, cutoff=0)
        advice = f"The tensors with the closest names are {close}."
    return popart_exception(f"Anchor tensor `{name}' not in Ir Tensors. {advice}")
