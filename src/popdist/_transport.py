"""Host collectives on torch.distributed, for any type, layout and device of tensor.

gloo aborts the process, or mixes bytes up, when instances disagree about a call. So each
operation first exchanges a description of its arguments, and all raise the same error.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from popdist._backend import synchronize
from popdist._context import getInstanceIndex, getNumInstances
from tremula.runtime import meeting
from tremula.runtime.process_group import group

# Types that gloo cannot reduce, or would round after every addition.
_WIDENED = {
    torch.bool: torch.int32,
    torch.int16: torch.int32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}


def reduce(
    tensors: Sequence[torch.Tensor], operation: str, mean: bool = False
) -> list[torch.Tensor]:
    """New tensors, reduced by ``operation`` (SUM, MIN, MAX, PRODUCT), in one message per type."""
    _agree(f"{'MEAN' if mean else operation} reduction", [_describe(each) for each in tensors])
    results = list(tensors)
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        members = [index for index, tensor in enumerate(tensors) if tensor.dtype == dtype]
        flat = torch.cat([_on_host(tensors[index]).flatten() for index in members])
        flat = flat.to(_WIDENED.get(dtype, dtype))
        if getNumInstances() > 1:
            dist.all_reduce(flat, getattr(dist.ReduceOp, operation), group())
        if mean:
            exact = flat.is_floating_point() or flat.is_complex()
            flat = flat.div(getNumInstances(), rounding_mode=None if exact else "floor")
        parts = flat.split([tensors[index].numel() for index in members])
        for index, part in zip(members, parts, strict=True):
            like = tensors[index]
            results[index] = part.view(like.shape).to(like.device, dtype, copy=True)
    return results


def gather(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Every instance's tensor. Their first dimensions may differ."""
    dtype, shape = _describe(tensor)
    _agree("gather", [[dtype, ["any", *shape[1:]] if shape else []]])
    shapes = _exchange(shape)
    return [
        data.view(tensor.dtype).view(shape).to(tensor.device)
        for data, shape in zip(gather_bytes(_as_bytes(tensor)), shapes, strict=True)
    ]


def broadcast_(tensors: Sequence[torch.Tensor], root: int, names: Sequence[str] = ()) -> None:
    """Overwrite each tensor with instance ``root``'s."""
    described = [_describe(tensor) for tensor in tensors]
    if names:
        described = [[name, *rest] for name, rest in zip(names, described, strict=True)]
    _agree(f"broadcast from {root}", described)
    if root not in range(getNumInstances()):
        raise ValueError(
            f"The root must be one of the instances 0 to {getNumInstances() - 1}, not {root!r}."
        )
    if getNumInstances() == 1:
        return
    for tensor in tensors:
        received = meeting.broadcast(tensor.detach(), root)
        if getInstanceIndex() != root:
            tensor.detach().copy_(received)


def gather_bytes(data: torch.Tensor) -> list[torch.Tensor]:
    """Every instance's vector of bytes, whatever their lengths."""
    synchronize()  # Answers an instance that is reading the others' state.
    if getNumInstances() == 1:
        return [data.clone()]
    lengths = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(getNumInstances())]
    dist.all_gather(lengths, torch.tensor([len(data)], device="cpu"), group())
    padded = torch.nn.functional.pad(data, (0, max(map(int, lengths)) - len(data)))
    received = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(received, padded, group())
    return [part[: int(length)] for part, length in zip(received, lengths, strict=True)]


def from_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _exchange(value: Any) -> list[Any]:
    parts = gather_bytes(from_bytes(json.dumps(value).encode()))
    return [json.loads(part.numpy().tobytes()) for part in parts]


def _agree(operation: str, arguments: list[Any]) -> None:
    calls = _exchange([operation, f"{len(arguments)} tensors", *arguments])
    for instance, call in enumerate(calls):
        for first, other in zip(calls[0], call, strict=False):
            if first != other:
                raise RuntimeError(
                    f"Mismatched collective: instance 0 has {first}, but instance {instance} has "
                    f"{other}. All must make the same calls, with the same types and shapes."
                )


def _describe(tensor: torch.Tensor) -> list[Any]:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"Expected a tensor, not {type(tensor).__name__}. Use torch.tensor().")
    return [str(tensor.dtype), list(tensor.shape)]


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg()


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8)
