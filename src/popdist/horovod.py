"""The calls of ``horovod.torch`` that IPU programs make: ``import popdist.horovod as hvd``.

Calls are matched by their order, so ``name`` is only a label. As in Horovod, ``allreduce``,
``grouped_allreduce``, ``allgather`` and ``broadcast`` are differentiable.
"""

import enum
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

import popdist
from popdist import _context, _transport

__all__ = [
    "Average",
    "Compression",
    "Max",
    "Min",
    "Product",
    "Sum",
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "grouped_allreduce",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
]


class _Operation(enum.Enum):
    AVERAGE = enum.auto()
    SUM = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    PRODUCT = enum.auto()


Average, Sum, Min, Max, Product = _Operation


class Compression(enum.Enum):
    """``fp16`` rounds floating-point values to half precision for the reduction."""

    none = enum.auto()
    fp16 = enum.auto()


def init(comm: None = None, process_sets: None = None) -> None:
    """Connect to the other instances."""
    if comm is not None or process_sets:
        raise ValueError(
            "MPI communicators and process sets are not supported. Call init() without "
            "arguments, and make subgroups with torch.distributed.new_group()."
        )
    popdist.init()


is_initialized = popdist.isBackendInitialized
shutdown = popdist.finalizeBackend
barrier = popdist.synchronize
size = popdist.getNumInstances
rank = popdist.getInstanceIndex
local_rank = popdist.getLocalInstanceIndex


def local_size() -> int:
    """The number of instances on this host."""
    count = _context.place().local_count
    if count is None:
        raise RuntimeError("The launcher does not tell. Set LOCAL_WORLD_SIZE on every host.")
    return count


def grouped_allreduce(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compression = Compression.none,
    op: _Operation | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[torch.Tensor]:
    """``allreduce`` of several tensors at once."""
    if op is not None and average is not None:
        raise ValueError("The op parameter supersedes average. Please provide only one of them.")
    if op is None:
        op = Average if average is None or average else Sum
    if not isinstance(op, _Operation):
        raise ValueError(f"op must be Average, Sum, Min, Max or Product, not {op!r}.")
    tensors = list(tensors)
    half = Compression(compression) is Compression.fp16
    sent = [each.half() if half and each.is_floating_point() else each for each in tensors]
    received = _AllReduce.apply(op, *(_scale(each, prescale_factor) for each in sent))
    return [
        _scale(result, postscale_factor).to(original.dtype)
        for result, original in zip(received, tensors, strict=True)
    ]


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compression = Compression.none,
    op: _Operation | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """The average (by default) over all instances. An average of integers is rounded down."""
    return grouped_allreduce(
        [tensor], average, name, compression, op, prescale_factor, postscale_factor
    )[0]


@torch.no_grad()
def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: _Operation | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """``allreduce`` in place."""
    return tensor.copy_(
        allreduce(tensor, average, name, Compression.none, op, prescale_factor, postscale_factor)
    )


def allgather(tensor: torch.Tensor, name: str | None = None) -> torch.Tensor:
    """All instances' tensors, joined along the first dimension, in which they may differ."""
    return _AllGather.apply(torch.atleast_1d(tensor))


def broadcast(tensor: torch.Tensor, root_rank: int, name: str | None = None) -> torch.Tensor:
    """A copy of instance ``root_rank``'s tensor. The argument is left unchanged."""
    return _Broadcast.apply(tensor, root_rank)


def broadcast_(tensor: torch.Tensor, root_rank: int, name: str | None = None) -> torch.Tensor:
    """``broadcast`` in place."""
    _transport.broadcast_([tensor], root_rank)
    return tensor


def broadcast_parameters(
    params: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor] | torch.Tensor],
    root_rank: int,
) -> None:
    """Overwrite a ``state_dict()``, ``named_parameters()`` or ``parameters()`` in place."""
    items = sorted(params.items()) if isinstance(params, Mapping) else params
    named = [item if isinstance(item, tuple) else ("", item) for item in items]
    _transport.broadcast_([each for _, each in named], root_rank, [name for name, _ in named])


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int) -> None:
    """Give every instance's optimiser the state and hyper-parameters of ``root_rank``'s."""
    # All ask for the state, because reading sharded state is itself a collective.
    state = broadcast_object(optimizer.state_dict(), root_rank)
    if rank() != root_rank:
        optimizer.load_state_dict(state)


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """Instance ``root_rank``'s object, which travels pickled."""
    data = _transport.from_bytes(pickle.dumps(obj if rank() == root_rank else None))
    length = broadcast(torch.tensor(len(data), device="cpu"), root_rank)
    if rank() == root_rank:
        broadcast_(data, root_rank)
        return obj
    return pickle.loads(broadcast_(data.new_empty(int(length)), root_rank).numpy().tobytes())


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Every instance's object, which travels pickled."""
    parts = _transport.gather(_transport.from_bytes(pickle.dumps(obj)))
    return [pickle.loads(part.numpy().tobytes()) for part in parts]


def _scale(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    return tensor if factor == 1 else (tensor * factor).to(tensor.dtype)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: _Operation, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.op = op
        return tuple(_transport.reduce(tensors, "SUM" if op is Average else op.name, op is Average))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.op not in (Average, Sum):
            raise RuntimeError("Only Average and Sum reductions are differentiable. Use detach().")
        return None, *grouped_allreduce(gradients, op=ctx.op)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        parts = _transport.gather(tensor)
        ctx.lengths = [len(part) for part in parts]
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return allreduce(gradient, op=Average).split(ctx.lengths)[rank()]


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, root: int) -> torch.Tensor:
        ctx.root = root
        return broadcast_(tensor.clone(), root)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        mean = allreduce(gradient, op=Average)
        return (mean if rank() == ctx.root else torch.zeros_like(mean)), None
