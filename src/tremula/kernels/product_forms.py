"""Other ways to write PyTorch's own products, which let Inductor fuse more."""

import torch
from torch import fx

from tremula.graph import new_bytes, value
from tremula.kernels.products import transposed_result
from tremula.kernels.rows import BYTE, Match, Row, Site, Stage, at

aten = torch.ops.aten


@at(aten.addmm.default)
def _separate_bias(site: Site, node: fx.Node) -> Match | None:
    """As a product and a sum, so that the sum fuses with what follows."""
    if node.kwargs or value(node).dtype not in (torch.float32, torch.float64):
        return None
    saving = new_bytes(node) * BYTE
    return Match(node.args, [node], lambda bias, left, right: left @ right + bias, saving)  # type: ignore[arg-type]


@at(aten.mm.default)
def _absorb_transpose(site: Site, node: fx.Node) -> Match | None:
    """``(a b)'`` as ``b' a'``, so that its readers do not stride through memory."""
    if (result := transposed_result(site, node)) is None:
        return None
    saving = new_bytes(node) * BYTE
    return Match(node.args, [result], lambda left, right: right.t() @ left.t(), saving)  # type: ignore[arg-type]


ROWS = [
    Row("separate bias", Stage.COMPILED, _separate_bias, 2e-6),
    Row("transposed product", Stage.COMPILED, _absorb_transpose, 2e-6),
]
