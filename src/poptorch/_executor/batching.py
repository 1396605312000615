"""Between the user's batches and the engine's micro-batches. This runs on every call."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from poptorch._errors import create_error, require
from poptorch._executor.arguments import Args, ArgsParser
from poptorch._logging import logger
from poptorch._ops.tensors import NARROWED
from poptorch.options import Options
from tremula.capture.containers import flatten, rebuild
from tremula.graph import Key
from tremula.plan import Keep, Plan
from tremula.program import Program

_SYNTHETIC_ZEROS, _SYNTHETIC_NORMAL = 1, 2
_Shortcut = tuple[list[tuple[torch.dtype, torch.Size]], list[int] | None]
"""What each argument must be, and their order in the Program unless it is the same."""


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
        self._shortcuts: dict[tuple[Any, ...], _Shortcut | None] = {}
        """By the number of positional arguments, then the keywords."""
        self._synthetic = _synthetic(tensors, options._Popart.options.get("syntheticDataMode"))
        self._changed = [i for i in range(len(tensors)) if Key("input", i) in program.graph.outputs]

    @property
    def synthetic(self) -> bool:
        return self._synthetic is not None

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[torch.Tensor]:
        """The call's tensors in the Program's order. Raises if it is unlike the first call."""
        form, given = (len(args), *kwargs), (*args, *kwargs.values()) if kwargs else args
        if (shortcut := self._shortcuts.get(form)) is not None:
            specs, order = shortcut
            for arg, (dtype, shape) in zip(given, specs):  # noqa: B905 - equal, and strict is slow
                if type(arg) is not torch.Tensor or arg.dtype is not dtype or arg.shape != shape:
                    break
            else:
                return given if order is None else [given[index] for index in order]
        tensors = self.compiled_for.match(self._parser(args, kwargs))
        if form not in self._shortcuts:
            self._shortcuts[form] = self._shortcut(given, list(kwargs))
        return tensors

    def _shortcut(self, given: Sequence[Any], keywords: Sequence[str]) -> _Shortcut | None:
        """Most calls pass only tensors. After one is bound, the rest need only their checks."""
        if any(type(arg) is not torch.Tensor for arg in given):
            return None
        distinct, split = [arg.detach() for arg in given], len(given) - len(keywords)
        call = self._parser(distinct[:split], dict(zip(keywords, distinct[split:], strict=True)))
        positions = {id(tensor): index for index, tensor in enumerate(distinct)}
        order = [positions.get(id(tensor), -1) for tensor in self.compiled_for.match(call)]
        if sorted(order) != list(range(len(given))):  # A default is a tensor.
            return None
        return [(x.dtype, x.shape) for x in given], None if order == sorted(order) else order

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
        self._single = isinstance(result, torch.Tensor)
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
