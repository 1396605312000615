"""Element-wise work on a gradient that is zero outside a few rows.

``f(gradient, dense)`` is ``f(0, dense)``, overwritten on those rows by ``f(sums, dense[rows])``.
So the gradient is never made. Where ``f(0, dense)`` is ``dense`` itself, as in plain SGD, only the
rows are touched.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import ancestors, call, descendants, family_of, new_bytes, value
from tremula.kernels.embeddings import LIBRARY, add_rows, spread_rows, sum_bags, summed_rows
from tremula.kernels.library import kernel_operator
from tremula.kernels.rows import BYTE, CALL, Match, Row, Site, Stage, are_float32, arguments, at

aten = torch.ops.aten
_SAME = (aten.detach, aten.alias, aten.clone)


def _is_element_wise(node: fx.Node, shape: torch.Size) -> bool:
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not tagged and family_of(node) not in (*_SAME, aten._to_copy):
        return False
    result = value(node)
    return isinstance(result, Tensor) and result.shape == shape and result.is_contiguous()


def _simplified(node: fx.Node, args: Sequence[Any], zero: Tensor) -> Tensor | None:
    """An operand that the result equals, given which operands are ``zero``.

    Zero times a single number counts as zero. If that number is not finite, the rows show it.
    """

    def vanishes(*factors: Any) -> bool:
        single = all(not isinstance(x, Tensor) or x.numel() == 1 for x in factors)
        return single and any(x is zero for x in factors)

    family = family_of(node)
    if family in _SAME:
        return args[0]
    if family is aten.where:
        return args[1] if args[1] is args[2] else None
    if family is aten.addcmul:
        return args[0] if vanishes(*args[1:3]) else None
    if node.kwargs:
        return None
    if family in (aten.add, aten.sub) and args[1] is zero:
        return args[0]
    if family is aten.add and args[0] is zero and len(args) == 2:
        return args[1]
    if family in (aten.mul, aten.neg, aten.abs) or (family is aten.div and args[0] is zero):
        return zero if vanishes(*args) else None
    return None


class _Region:
    """The element-wise nodes between a gradient and ``ends``."""

    def __init__(
        self, gradient: fx.Node, ends: Sequence[fx.Node], affected: Collection[fx.Node]
    ) -> None:
        self.gradient, self.ends, self.shape = gradient, ends, value(gradient).shape
        nodes = ancestors(ends, lambda node: node in affected and node is not gradient)
        inside = {node for node in nodes if node in affected}
        # Dense work that only the region reads joins it, or its result would have to be stored.
        work = sorted(nodes - inside)
        while work:
            node = work.pop()
            fits = node not in inside and _is_element_wise(node, self.shape)
            if fits and all(user in inside for user in node.users):
                inside.add(node)
                work += node.all_input_nodes
        self.nodes = sorted(inside - {gradient})
        outside = (x for node in self.nodes for x in node.all_input_nodes if x not in inside)
        self.operands = [*gradient.all_input_nodes, *dict.fromkeys(outside)]

    def parts(self, rows: Tensor, sums: Tensor, *others: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each end's values outside the rows, which may be just one, and on them."""
        zero = sums.new_zeros(1, 1)

        def gathered(x: Tensor) -> Tensor:
            if x.dim() < 2 or len(x) == 1:
                return x
            return sum_bags(x, rows[:, None], 1.0) if x.dtype == torch.float32 else x[rows]

        def elsewhere(node: fx.Node, args: Any, kwargs: Any) -> Tensor:
            same = _simplified(node, args, zero)
            usable = isinstance(same, Tensor) and same.dtype == value(node).dtype
            return same if usable else call(node, args, kwargs)  # type: ignore[return-value]

        # The rows first, so that the dense pass can overwrite its operands.
        on_rows = self._run(call, sums, [*map(gathered, others)])
        return list(zip(self._run(elsewhere, zero, others), on_rows, strict=True))

    def _run(self, apply: Callable[..., Any], gradient: Tensor, others: Sequence[Tensor]) -> Any:
        values = {self.gradient: gradient, **dict(zip(self.operands[2:], others, strict=True))}
        for node in self.nodes:
            operands: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = apply(node, operands[0], dict(operands[1]))
        return [values[end] for end in self.ends]

    def whole(self, rows: Tensor, elsewhere: Tensor, on_rows: Tensor) -> Tensor:
        if elsewhere.shape != self.shape:
            elsewhere = elsewhere.expand(self.shape)
        return elsewhere.contiguous().index_put((rows,), on_rows)

    def added_to(self) -> fx.Node | None:
        """The operand ``x``, if the one end is ``x + number * gradient``."""
        table, current = None, self.gradient
        for node in self.nodes:
            others = [x for x in node.args if x is not current]
            tables = [x for x in others if isinstance(x, fx.Node) and value(x).numel() > 1]
            family = family_of(node)
            if node.kwargs or len(others) != len(node.args) - 1:
                return None
            if family in (aten.add, aten.addcmul) and table is None and tables == [node.args[0]]:
                table = tables[0]
            elif family not in _SAME:
                scales = family is aten.mul or (family is aten.div and node.args[0] is current)
                if table is not None or tables or not scales:
                    return None
            current = node
        return table if self.ends == [current] and are_float32(*self.nodes) else None

    def factor(self, others: Sequence[Tensor]) -> Tensor:
        """That number."""
        zero = torch.zeros(1, 1, dtype=torch.float32)
        return self._run(call, zero + 1, [x if x.numel() == 1 else zero for x in others])[0]


def _update(region: _Region, rows: Tensor, *operands: Tensor) -> list[Tensor]:
    return [region.whole(rows, *parts) for parts in region.parts(rows, *operands)]


def _addition(region: _Region, table: Tensor, *operands: Any) -> Tensor:
    return add_rows(table, region.factor(operands[4:]), *operands[:4])


def _update_match(site: Site, region: _Region, saving: float) -> Match:
    """A slot that only gains a multiple of the gradient needs no copy of its rows."""
    table, graph, end = region.added_to(), site.graph, region.ends[0]
    keys = [key for key, node in graph.outputs.items() if node is end]
    if table is None or end.users or [graph.inputs.get(key) for key in keys] != [table]:
        return Match(region.operands, region.ends, functools.partial(_update, region), saving)
    lookups: Any = region.operands[0].all_input_nodes[0].args[:4]
    operands = [table, *lookups, *region.operands[2:]]
    saving = max(saving, 8 * region.shape.numel() * BYTE)
    return Match(operands, region.ends, functools.partial(_addition, region), saving)


def _sum(region: _Region, rows: Tensor, *operands: Tensor) -> Tensor:
    ((elsewhere, on_rows),) = region.parts(rows, *operands[: len(region.operands) - 1])
    if elsewhere.numel() > 1:
        return region.whole(rows, elsewhere, on_rows).sum()
    unmet = region.shape.numel() - on_rows.numel()
    return on_rows.sum() + elsewhere.sum() * unmet if unmet else on_rows.sum()


def _matches(site: Site, gradient: fx.Node) -> Iterator[Match]:
    shape, count = value(gradient).shape, len(value(gradient.all_input_nodes[0]))
    if shape[0] == 1:  # Its one row could not be told from one that is broadcast.
        return
    # A dense gradient with the rows added is just another dense gradient.
    totals = {node for node in gradient.users if node.target is aten.add.Tensor}
    dense = descendants(user for total in totals for user in total.users)
    affected = descendants([gradient], lambda x: x not in dense and _is_element_wise(x, shape))
    readers = {user for node in affected for user in node.users if user not in affected}
    sums = {node for node in readers if node.target is aten.sum.default and not node.kwargs}
    sums -= {node for node in sums if node.all_input_nodes[0] in totals}
    wanted = {x for node in readers - sums for x in node.all_input_nodes} | site.outputs
    if gradient in wanted:
        return

    def saving(region: _Region) -> float:
        tables = sum(value(x).shape == shape for x in region.operands) + len(region.ends)
        return 4 * shape[1] * (4 * shape[0] - 2 * tables * count) * BYTE - 2 * tables * CALL

    if ends := sorted(affected & wanted):
        region = _Region(gradient, ends, affected)
        yield _update_match(site, region, saving(region))
    for node in sorted(sums):
        region = _Region(gradient, node.all_input_nodes, affected)
        # The update may compute the same nodes. As operands, never read, they are left to it.
        operands = [*region.operands, gradient, *region.nodes]
        yield Match(operands, [node], functools.partial(_sum, region), saving(region))


def _find(site: Site) -> Iterator[Match]:
    for node in site.graph.nodes:
        if node.target is spread_rows:
            yield from _matches(site, node)


@kernel_operator("(Tensor rows, Tensor values, int height) -> (Tensor, Tensor)")
def placed_rows(rows: Tensor, values: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """Where each row of a table is among ``rows``, or -1.

    The values pass through, or Inductor would compute them again for every row of the table.
    """
    places = rows.new_full((height,), -1, dtype=torch.int32)
    places[rows] = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    return places, values.clone(memory_format=torch.contiguous_format)


def _overlaid(dense: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    places, values = placed_rows(rows, values, len(dense))
    return torch.where(places[:, None] < 0, dense, values[places.clamp(min=0)])


@at(aten.index_put.default)
def _overlays(site: Site, node: fx.Node) -> Match | None:
    """Inductor would copy a dense pass's result to its slot, after writing the rows into it."""
    dense, (rows, *_), values = list(arguments(node).values())[:3]
    if rows is None or [x.target for x in rows.all_input_nodes] != [summed_rows]:
        return None
    if node not in site.outputs or not _is_element_wise(dense, value(node).shape):
        return None
    return Match([dense, rows, values], [node], _overlaid, 2 * new_bytes(node) * BYTE - 4 * CALL)


ROWS = [
    Row("row update", Stage.FUSION, _find, 1e-5, [LIBRARY]),
    Row("row overlay", Stage.COMPILED, _overlays, 0.0),
]
