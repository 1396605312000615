"""Between the user's batches and the engine's micro-batches."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from poptorch._errors import create_error, require
from poptorch._logging import logger
from poptorch._ops.tensors import NARROWED
from poptorch.options import Options
from tremula.capture.containers import PARSERS, rebuild
from tremula.plan import Keep, Plan
from tremula.program import Program

_SYNTHETIC_ZEROS, _SYNTHETIC_NORMAL = 1, 2


def micro_batch(tensor: torch.Tensor, options: Options) -> torch.Tensor:
    """The first micro-batch of an input, as an example to capture with."""
    iterations, accumulation = options.device_iterations, options.Training.gradient_accumulation
    replicas, group_size = options.replication_factor, options.input_group_size
    parts = iterations * (replicas // group_size) * accumulation
    rows = len(tensor) if tensor.dim() else 1
    require(
        rows % parts == 0,
        f"Invalid batch dimension: In the input {tensor.shape}, the batch dimension ({rows}) must "
        f"be a multiple of Options.deviceIterations({iterations}) * "
        f"(Options.replicationFactor({replicas}) / "
        f"Options.inputReplicaGrouping.input_group_size({group_size})) * "
        f"Options.Training.gradientAccumulation({accumulation}) = {parts} because it is used to "
        "calculate the batch size which will be executed on the device in any given iteration. "
        "poptorch.DataLoader makes batches of the right size.",
    )
    if tensor.requires_grad:
        logger.warning(
            "Input tensor has requires_grad=True set. This tensor will be detached because "
            "backward pass via inputs is not supported."
        )
    return (tensor[: rows // parts] if tensor.dim() else tensor).detach().contiguous()


def synthetic(tensors: Sequence[torch.Tensor], options: Options) -> list[torch.Tensor] | None:
    """Stand-ins for the inputs. Integers are zero, which is a valid label and a valid index."""
    if not (mode := options._Popart.options.get("syntheticDataMode")):
        return None
    generator = torch.Generator().manual_seed(0)
    draw = torch.randn if mode == _SYNTHETIC_NORMAL else torch.rand
    return [
        draw(like.shape, generator=generator).to(like.dtype)
        if like.is_floating_point() and mode != _SYNTHETIC_ZEROS
        else torch.zeros(like.shape, dtype=like.dtype)
        for like in tensors
    ]


def _no_backward(*args: Any, **kwargs: Any) -> NoReturn:
    raise create_error(
        "backward() cannot be called explicitly on outputs of a PopTorch model. If you're using "
        "a trainingModel, the backwards pass is performed automatically when invoking the model. "
        "If you're using an inferenceModel, you should use a trainingModel instead."
    )


# The empty __getstate__ keeps the guard out of pickles, which torch.load would refuse.
_OUTPUT_GUARD = {"backward": _no_backward, "__getstate__": dict}


class Outputs:
    """Gives the engine's outputs the SDK's shapes and types, in the model's own containers."""

    def __init__(
        self, result: Any, constants: dict[int, torch.Tensor], program: Program, plan: Plan
    ) -> None:
        self._result = result
        self._constants = constants
        self._single = isinstance(result, torch.Tensor)
        self._flat = type(result) is tuple and all(map(torch.is_tensor, result)) and not PARSERS
        self._layouts = []
        for spec, output in zip(program.outputs, plan.outputs, strict=True):
            count = plan.replicas
            if output.keep is Keep.ALL:
                count *= plan.micro_batches // output.period
            rows = count * math.prod(spec.shape[:1])
            shape = (rows, *spec.shape[1:]) if spec.shape or count > 1 else ()
            self._layouts.append((shape, NARROWED.get(spec.dtype)))

    def tensors(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tensors = []
        for output, (shape, narrowed) in zip(outputs, self._layouts):  # noqa: B905
            if narrowed is not None:
                output = output.to(narrowed)
            tensor = output.reshape(*shape) if shape else output.reshape(())
            tensor.__dict__.update(_OUTPUT_GUARD)
            tensors.append(tensor)
        return tensors

    def result(self, tensors: list[torch.Tensor]) -> Any:
        """What ``forward`` returned, holding ``tensors``."""
        if self._constants:
            for position, constant in self._constants.items():
                tensors.insert(position, constant)
        if self._single:
            return tensors[0]
        return tuple(tensors) if self._flat else rebuild(self._result, tensors)
