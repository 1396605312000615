"""Between the user's batches and the engine's micro-batches. This runs on every call."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from poptorch._errors import Error, create_error, require
from poptorch._executor.arguments import Args, ArgsParser
from poptorch._logging import logger
from poptorch._ops.tensors import NARROWED
from poptorch._structure import flatten, rebuild
from poptorch.options import Options
from tremula.graph import Key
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


class Inputs:
    """Turns a call's arguments into the engine's inputs."""

    def __init__(self, parser: ArgsParser, first: Args, program: Program, options: Options) -> None:
        self._parser = parser
        tensors = first.tensors()
        self.compiled_for = first.with_tensors(tensors)  # The caller may reuse its containers.
        self._warned = False
        # Most calls pass only tensors, by position. That is enough if the rest are defaults.
        self._plain: list[tuple[torch.dtype, torch.Size]] | None = None
        if _all_identical(first.args[: len(tensors)], tensors) and self._accepts(tensors):
            self._plain = [(tensor.dtype, tensor.shape) for tensor in tensors]
        self._synthetic = _synthetic(tensors, options._Popart.options.get("syntheticDataMode"))
        self._changed = [i for i in range(len(tensors)) if Key("input", i) in program.graph.outputs]

    @property
    def synthetic(self) -> bool:
        return self._synthetic is not None

    def _accepts(self, args: Sequence[torch.Tensor]) -> bool:
        try:
            self.compiled_for.match(self._parser(args, {}))
        except (Error, AssertionError):
            return False
        return True

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[torch.Tensor]:
        plain = self._plain
        if plain is not None and not kwargs and len(args) == len(plain):
            for arg, (dtype, shape) in zip(args, plain, strict=True):
                if type(arg) is not torch.Tensor or arg.dtype is not dtype or arg.shape != shape:
                    break
            else:
                return args
        return self.compiled_for.match(self._parser(args, kwargs))

    def prepare(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Contiguous tensors outside autograd. They are copies only if they have to be."""
        return self._synthetic or [
            tensor if tensor.is_contiguous() and not tensor.requires_grad else self._convert(tensor)
            for tensor in given
        ]

    def copy_back(self, given: Sequence[torch.Tensor], used: Sequence[torch.Tensor]) -> None:
        """Pass on the changes that ``forward`` made to copies."""
        for index in self._changed:
            if not given[index].is_contiguous() and not self._synthetic:
                given[index].detach().copy_(used[index])

    def _convert(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_contiguous() and not self._warned:
            self._warned = True
            logger.warning(
                "At least one input tensor is not contiguous: "
                "non-contiguous tensors will be converted."
            )
        return tensor.detach().contiguous()


def _all_identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _synthetic(tensors: Sequence[torch.Tensor], mode: int | None) -> list[torch.Tensor] | None:
    """Stand-ins for the inputs. Integers are zero, which is a valid label and a valid index."""
    if not mode:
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
        self._flat = type(result) is tuple and _all_identical(result, flatten(result))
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
        for output, (shape, narrowed) in zip(outputs, self._layouts, strict=True):
            tensor = (output if narrowed is None else output.to(narrowed)).reshape(shape)
            tensor.__dict__.update(_OUTPUT_GUARD)
            tensors.append(tensor)
        return tensors

    def result(self, tensors: list[torch.Tensor]) -> Any:
        """What ``forward`` returned, holding ``tensors``."""
        for position, constant in self._constants.items():
            tensors.insert(position, constant)
        return tuple(tensors) if self._flat else rebuild(self._result, tensors)
