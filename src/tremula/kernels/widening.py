"""Products and convolutions of bfloat16, on a processor without instructions for it.

PyTorch's operators are many times slower there than those of float32. They sum in float32 as well,
so widening the operands and rounding the result means the same.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import call, tensors_in, value
from tremula.kernels.rows import BYTE, MULTIPLICATION, Match, Row, Site, Stage, at, results

aten = torch.ops.aten
_SLOWDOWN = 3
"""At the least, with AVX-512. With AVX2 it can be a hundred."""


def _has_bfloat16() -> bool:
    return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)


def _multiplications(node: fx.Node) -> int:
    operands = [value(x) for x in node.args if isinstance(x, fx.Node)]
    if node.target is aten.convolution.default:
        return value(node).numel() * math.prod(operands[1].shape[1:])
    if node.target is aten.convolution_backward.default:
        return operands[0].numel() * math.prod(operands[2].shape[1:])
    return value(node).numel() * operands[-1].shape[-2]


@at(
    *(aten.mm.default, aten.bmm.default, aten.addmm.default),
    *(aten.convolution.default, aten.convolution_backward.default),
)
def _widened(site: Site, node: fx.Node) -> Match | None:
    operands = node.all_input_nodes
    if any(value(x).dtype != torch.bfloat16 for x in operands) or _has_bfloat16():
        return None
    several = None if isinstance(value(node), Tensor) else results(node)

    def compute(*tensors: Tensor) -> Any:
        wide = {x: tensor.float() for x, tensor in zip(operands, tensors, strict=True)}
        args: Any = fx.map_arg(node.args, wide.__getitem__)
        found = call(node, args, dict(node.kwargs))
        return found.bfloat16() if several is None else [found[i].bfloat16() for i in several]

    moved = 5 * sum(x.nbytes for x in tensors_in([value(x) for x in (node, *operands)]))
    saving = (_SLOWDOWN - 1) * _multiplications(node) * MULTIPLICATION - moved * BYTE
    return Match(operands, [node] if several is None else [*several.values()], compute, saving)


ROWS = [Row("widened bfloat16", Stage.TYPES, _widened, 4e-3)]
