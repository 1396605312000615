"""The row that turns each group into a pass."""

from collections.abc import Iterator

from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels.elementwise.assembly import assemble
from tremula.kernels.elementwise.groups import Group, Grouping
from tremula.kernels.elementwise.passes import LIBRARY, fused_pass
from tremula.kernels.elementwise.recomputation import recomputed
from tremula.kernels.elementwise.walks import Walk, extent
from tremula.kernels.rows import BYTE, Match, Row, Site, Stage

_OPERATOR = 1.5e-6
_PASS = 12e-6
"""The costs of calling one of PyTorch's operators, and the interpreter."""


def _bytes(node: fx.Node | None, walk: Walk) -> int:
    return 0 if node is None else extent(walk) * value(node).itemsize


def _match(group: Group, outputs: list[fx.Node]) -> Match | None:
    reads = {key: walk for key, walk in group.reads.items() if key[0] not in group.values}
    inputs = list(dict.fromkeys(owner for owner, _ in reads))
    if not inputs or not outputs:
        return None
    apart = sum(
        step.extra_bytes
        + sum(_bytes(read.owner, read.walk) for read in set(step.reads))
        + sum(_bytes(write.node, write.walk) for write in step.writes)
        for step in group.steps
    )
    together = sum(_bytes(owner, walk) for (owner, _), walk in reads.items())
    together += sum(value(node).numel() * value(node).itemsize for node in outputs)

    def run(*operands: Tensor) -> list[Tensor]:
        return fused_pass(operands, assemble(group, inputs, outputs).text())

    saving = (apart - together) * BYTE + len(group.steps) * _OPERATOR - _PASS
    return Match(inputs, outputs, run, saving)


def _passes(site: Site) -> Iterator[Match]:
    grouping = Grouping(site.graph)
    return filter(None, (_match(group, grouping.outputs(group)) for group in grouping.groups))


ROWS = [Row("element-wise pass", Stage.DIRECT, _passes, 2e-6, [LIBRARY], prepare=recomputed)]
