"""Operators that PyTorch lacks: dynamic slices, CTC decoding and two from ``torch_cluster``."""

import math
from typing import Any

import torch
from torch import Tensor

from poptorch._errors import create_error, sdk_errors
from poptorch._ops import context
from poptorch._ops.context import require_tensor
from tremula import ops

NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}
"""The types that an IPU holds 64-bit tensors in."""


def _check_slice(name: str, tensor: Any, start: Any, **integers: Any) -> None:
    require_tensor(tensor, f"{name} must take a torch.tensor input")
    require_tensor(start, f"Slice start argument to {name} must be a torch.tensor")
    for what, number in integers.items():
        if not isinstance(number, int):
            raise create_error(f"{what} must be an integer.")
    if integers["Size"] == 0:
        raise create_error("The start and end of a slice must be different.")
    if integers["Size"] < 0:
        raise create_error(
            "Taking a slice of a tensor with the end less than the start is not supported."
        )


@sdk_errors()
def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """``tensor[start : start + size : step]`` along ``dim``, whose length ``size`` divides."""
    _check_slice("dynamic_slice", tensor, start, Dimension=dim, Size=size, Step=step)
    if step < 1:
        raise create_error("Slicing step must be at least 1.")
    if context.current() and tensor.size(dim) % size:
        raise create_error(
            f"The size of the slice ({size}) must be a factor of the slicing dimension "
            f"({tensor.size(dim)}). For other sizes, use index_select()."
        )
    return ops.dynamic_slice(tensor, dim, start, size, step)


@sdk_errors()
def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """A copy of ``input`` with ``src`` in ``[start : start + size]`` along ``dim``."""
    _check_slice("dynamic_update", input, start, Dimension=dim, Size=size)
    require_tensor(src, "Src argument to dynamic_update must be a torch.tensor")
    if input.dim() != src.dim():
        raise create_error(
            f"input and src tensors must have same dimensionality. ({input.dim()}) vs ({src.dim()})"
        )
    own, given = (NARROWED.get(x.dtype, x.dtype) for x in (input, src))
    if own != given:
        raise create_error(f"input and src tensor must have same dtype. ({own} vs {given})")
    if src.size(dim) != size:
        raise create_error(f"size is {size}, but src has {src.size(dim)} along dimension {dim}.")
    return ops.dynamic_update(input, src.to(input.dtype), dim, start)


@sdk_errors()
def ctc_beam_search_decoder(
    probs: Tensor, lengths: Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> tuple[Tensor, ...]:
    """Decode log-probabilities of shape ``[time, batch, classes]``.

    Returns the best paths' log-probabilities and lengths, each ``[batch, top_paths]``, and
    their labels, ``[batch, top_paths, time]``, padded with zeros.
    """
    require_tensor(probs, "ctc_beam_search_decoder: probs must be a torch.tensor argument")
    require_tensor(lengths, "ctc_beam_search_decoder: lengths must be a torch.tensor argument")
    return tuple(ops.ctc_beam_search(probs, lengths, blank, beam_width, top_paths))


@sdk_errors()
def fps(src: Tensor, ptr: list[int], ratio: float = 0.5, random_start: bool = False) -> Tensor:
    """Farthest point sampling: the indices of ``ratio`` of each ``src[ptr[i] : ptr[i + 1]]``."""
    require_tensor(src, "`fps` must take a torch.tensor input")
    if not isinstance(ptr, list) or len(ptr) < 2:
        raise create_error("`ptr` must be a list of integers, with at least 2 elements.")
    if not isinstance(ratio, float):
        raise create_error(f"`ratio` must be of float type. {type(ratio)} is not supported.")
    if not isinstance(random_start, bool):
        raise create_error(
            f"`random_start` must be of bool type. {type(random_start)} is not supported."
        )
    return ops.farthest_points(src, ptr, ratio, random_start)


def nearest(
    x: Tensor,
    y: Tensor,
    batch_x: list[int] | Tensor | None = None,
    batch_y: list[int] | Tensor | None = None,
) -> Tensor:
    """For each row of ``x``, the index of the nearest row of ``y`` in the same sample."""
    require_tensor(x, "`nearest` must take a torch.tensor `x` input")
    require_tensor(y, "`nearest` must take a torch.tensor `y` input")
    own, other = _samples("x", x, batch_x), _samples("y", y, batch_y)
    if isinstance(own, list) and isinstance(other, list) and set(own) != set(other):
        raise ValueError("Some batch indices occur in only one of 'batch_x' and 'batch_y'.")
    x, y = (points.reshape(len(points), -1).float() for points in (x, y))
    distances = (x[:, None] - y).square().sum(-1)
    own, other = (torch.as_tensor(samples, device=x.device) for samples in (own, other))
    return distances.masked_fill(own[:, None] != other, math.inf).argmin(1)


def _samples(name: str, points: Tensor, batch: Any) -> list[int] | Tensor:
    if batch is not None and not isinstance(batch, list | Tensor):
        raise create_error(f"`batch_{name}` must be a torch.Tensor or a list, not {type(batch)}.")
    if batch is None or not len(batch):
        return [0] * len(points)
    if len(batch) != len(points) or (isinstance(batch, list) and batch != sorted(batch)):
        raise ValueError(f"'batch_{name}' must be sorted, with an entry for each row of {name}.")
    return batch
