"""The row that turns each group into a pass."""

from collections.abc import Hashable, Iterator

from torch import Tensor, fx

from tremula.graph import value
from tremula.kernels.elementwise.assembly import assemble
from tremula.kernels.elementwise.groups import Group, Grouping
from tremula.kernels.elementwise.passes import LIBRARY, fused_pass
from tremula.kernels.elementwise.recomputation import recomputed
from tremula.kernels.elementwise.storage import dense_form
from tremula.kernels.elementwise.walks import Walk, extent
from tremula.kernels.rows import BYTE, Match, Row, Site, Stage

_OPERATOR = 1.5e-6
_PASS = 12e-6
"""The costs of calling one of PyTorch's operators, and the interpreter."""


def _bytes(node: fx.Node | None, walk: Walk) -> int:
    return 0 if node is None else extent(walk) * value(node).itemsize


def _signature(group: Group, inputs: list[fx.Node], outputs: list[fx.Node]) -> Hashable:
    """Equal for groups with the same program, such as those of a model's layers."""
    nodes = dict.fromkeys([*inputs, *outputs, *group.values])
    numbers: dict[fx.Node | None, int] = {node: number for number, node in enumerate(nodes)}
    steps = tuple(
        (
            group.steps[step],
            *((numbers.get(owner), *rest) for owner, *rest in step.reads),
            *((numbers[node], *rest) for node, *rest in step.writes),
        )
        for step in sorted(group.steps, key=lambda step: step.node)
    )
    forms = tuple((dense_form(value(node)), value(node).dtype) for node in nodes)
    totals = tuple(group.values.get(node, ()) is None for node in nodes)
    return len(inputs), len(outputs), group.row, forms, totals, steps


def _match(group: Group, outputs: list[fx.Node], texts: dict[Hashable, str]) -> Match | None:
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
        signature = _signature(group, inputs, outputs)
        if signature not in texts:
            texts[signature] = assemble(group, inputs, outputs).text()
        return fused_pass(operands, texts[signature])

    saving = (apart - together) * BYTE + len(group.steps) * _OPERATOR - _PASS
    return Match(inputs, outputs, run, saving)


def _passes(site: Site) -> Iterator[Match]:
    grouping = Grouping(site.graph)
    texts: dict[Hashable, str] = {}
    return filter(None, (_match(x, grouping.outputs(x), texts) for x in grouping.groups))


ROWS = [Row("element-wise pass", Stage.DIRECT, _passes, 2e-6, [LIBRARY], prepare=recomputed)]
