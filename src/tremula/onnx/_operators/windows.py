"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tremula.onnx._limits import check_size
from tremula.onnx._node import Node

AUTO_PADS = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}
WINDOW = {"auto_pad": "NOTSET", **dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"))}
"""The attributes, for an operator that has no schema."""


def per_axis(node: Node, attribute: str, count: int, default: int) -> list[int]:
    values = list(node.get(attribute) or [default] * count)
    if len(values) != count:
        raise ValueError(f"{attribute} must have {count} entries, not {len(values)}")
    if default and min(values, default=1) < 1:
        raise ValueError(f"{attribute} must be positive, not {values}")
    return values


@dataclass(frozen=True)
class Windows:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    begins: list[int]
    ends: list[int]
    overhangs: list[int]
    """Padding beyond ``ends`` for the partial windows of ``ceil_mode``."""
    counts: list[int]

    @property
    def full_ends(self) -> list[int]:
        return [end + extra for end, extra in zip(self.ends, self.overhangs, strict=True)]

    def unfold(self, padded: Tensor) -> Tensor:
        """``[batch, channel, *counts, *kernel]``, as a view."""
        settings = zip(self.kernel, self.strides, self.dilations, strict=True)
        for axis, (size, stride, dilation) in enumerate(settings, 2):
            padded = padded.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        return padded


def windows(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> Windows:
    rank = len(sizes)
    if len(kernel) != rank:
        raise ValueError(f"a kernel of {list(kernel)} does not suit {rank} spatial dimensions")
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    mode = node.choice("auto_pad", AUTO_PADS, "NOTSET")
    pads = per_axis(node, "pads", 2 * rank, 0) if mode == "NOTSET" else [0] * (2 * rank)
    begins, ends, overhangs, counts = pads[:rank], pads[rank:], [], []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        if mode.startswith("SAME"):
            total = max((-(-size // stride) - 1) * stride + span - size, 0)
            begins[axis] = (total + (mode == "SAME_LOWER")) // 2
            ends[axis] = total - begins[axis]
        room = size + begins[axis] + ends[axis] - span
        count = room // stride + 1
        if node.get("ceil_mode") and room % stride and count * stride < size + begins[axis]:
            count += 1
        if count < 1:
            raise ValueError(f"the kernel {list(kernel)} is larger than the padded input")
        counts.append(count)
        overhangs.append(max((count - 1) * stride - room, 0))
    check_size(counts)
    return Windows(list(kernel), strides, dilations, begins, ends, overhangs, counts)
