"""Strings the parts that ``patterns`` finds into the longest chains."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from tremula.graph import Spec, call, is_view, value
from tremula.kernels.chains import layouts, operators, patterns
from tremula.kernels.chains.passes import Chain, Layer, Link, Weights
from tremula.kernels.chains.patterns import FoundLayer, FoundNorm, shape
from tremula.kernels.rows import BYTE, CALL, Match, Row, Site, Stage, at, results

aten = torch.ops.aten
_PASSES_SAVED = {Layer.NONE: 0, Layer.POINTWISE: 1, Layer.DEPTHWISE: 8, Layer.MAX_POOL: 8}
_PASSES_SAVED_BY_NORM = 10
_ERROR = 2e-5


@dataclass
class _Draft:
    """A chain, and where it lies in the graph."""

    site: Site
    x: fx.Node
    result: fx.Node
    gate: fx.Node | None = None
    factor: fx.Node | None = None
    residual: fx.Node | None = None
    pooled: fx.Node | None = None
    links: list[Link] = field(default_factory=list)
    weights: list[fx.Node | None] = field(default_factory=list)
    statistics: list[fx.Node | None] = field(default_factory=list)
    parts: set[fx.Node] = field(default_factory=set)
    """The results of its layers and normalisations."""
    saving: float = 0.0

    @property
    def reader(self) -> fx.Node | None:
        return self.site.only_user(self.result)

    @property
    def layers(self) -> set[Layer]:
        return {link.layer for link in self.links}

    def advance(self, result: fx.Node) -> None:
        self.parts.add(result)
        self.result = patterns.last_alias(self.site, result)

    def add(self, layer: FoundLayer | None, norm: FoundNorm | None) -> None:
        link, weights = Link(), Weights()
        if layer:
            link, weights = Link(layer.layer, layer.window), layer.weights
            self.saving += _PASSES_SAVED[layer.layer] * self._pass(layer.operand) - CALL
            self.advance(layer.result)
        if norm:
            link = link._replace(norm=norm.norm)
            weights = norm.weights._replace(kernel=weights.kernel, bias=weights.bias)
            self.saving += _PASSES_SAVED_BY_NORM * self._pass(norm.operand) - 2 * CALL
            self.statistics += norm.statistics
            self.advance(norm.result)
        self.links.append(link)
        self.weights += weights

    def _pass(self, x: fx.Node) -> float:
        return 4 * self.site.lanes * value(x).numel() * BYTE

    def take_epilogue(self) -> None:
        """Whatever follows a normalisation, element by element."""
        factor = patterns.other_operand(self.reader, aten.mul.Tensor, self.result)
        fits = factor and patterns.is_per_image(factor, self.result, [1, shape(self.result)[1]])
        if fits and factor not in self.site.differentiated:
            self.factor = factor
            self.advance(next(iter(self.result.users)))
        residual = patterns.other_operand(self.reader, aten.add.Tensor, self.result)
        if residual and shape(residual) == shape(self.result):
            self.residual = residual
            self.advance(next(iter(self.result.users)))
        if activation := patterns.activation_at(self.reader):
            self.links[-1] = self.links[-1]._replace(activation=activation)
            self.advance(next(iter(self.result.users)))

    def match(self) -> Match:
        chain = Chain(tuple(self.links), self.pooled is not None)
        outputs = [self.result, *filter(None, [self.pooled]), *self.statistics]
        shapes = [shape(node) if node else None for node in outputs]

        def function(*operands: Tensor | None) -> list[Tensor]:
            found = zip(chain(*operands), shapes, strict=True)  # type: ignore[arg-type]
            return [x.view((len(x), *form)) for x, form in found if form is not None]

        inputs = [self.x, self.gate, self.factor, self.residual]
        return Match(inputs, list(filter(None, outputs)), function, self.saving, self.weights)


def _drafts(site: Site) -> Iterator[_Draft]:
    norms = list(filter(None, (patterns.norm_at(site, node) for node in site.graph.nodes)))
    layers = list(filter(None, (patterns.layer_at(site, node) for node in site.graph.nodes)))
    norm_of = {found.operand: found for found in norms if site.only_user(found.operand)}
    layer_of = {found.operand: found for found in layers if site.only_user(found.operand)}
    taken: set[fx.Node] = set()

    def norm_after(layer: FoundLayer) -> FoundNorm | None:
        return norm_of.get(patterns.last_alias(site, layer.result))

    def grow(draft: _Draft) -> _Draft:
        while draft.links[-1].norm:
            end = draft.result, draft.links[-1], set(draft.parts)
            draft.take_epilogue()
            if not taken.isdisjoint(draft.parts):  # The sum's other operand has claimed it.
                draft.result, draft.links[-1], draft.parts = end
                draft.factor = draft.residual = None
            layer = layer_of.get(draft.result)
            if draft.factor or draft.residual or not layer:
                draft.pooled = next(filter(patterns.is_mean_over_pixels, draft.result.users), None)
                break
            draft.add(layer, norm_after(layer))
        taken.update(draft.parts)
        return draft

    starts: list[FoundNorm | FoundLayer] = [*norms, *layers]
    for found in sorted(starts, key=lambda found: found.result):
        if found.result in taken:
            continue
        draft = _Draft(site, found.operand, found.result)
        if isinstance(found, FoundNorm):
            draft.add(None, found)
            yield grow(draft)
            continue
        norm = norm_after(found)
        if found.layer is Layer.POINTWISE:
            _take_gate(draft)
        # Alone and without a backward pass, a convolution is better off with packed weights.
        trained = found.result in site.differentiated
        alone = {Layer.MAX_POOL: True, Layer.DEPTHWISE: trained}
        if norm or alone.get(found.layer, trained and draft.gate is not None):
            draft.add(found, norm)
            yield grow(draft)


def _take_gate(draft: _Draft) -> None:
    """The product that ends a squeeze-and-excitation block."""
    product = draft.x
    if product.target is aten.mul.Tensor and draft.site.only_user(product):
        for x in product.all_input_nodes:
            gate = patterns.other_operand(product, aten.mul.Tensor, x)
            if gate and patterns.is_per_image(gate, x, [shape(x)[1]]):
                draft.x, draft.gate = x, gate


_NAMES = {
    Layer.MAX_POOL: "max pooling",
    Layer.DEPTHWISE: "depthwise convolution",
    Layer.POINTWISE: "pointwise chain",
    Layer.NONE: "channel norm",
}
"""A chain belongs to the row of the first of these layers that it has."""


def _chains(layer: Layer) -> Callable[[Site], Iterable[Match]]:
    def find(site: Site) -> Iterable[Match]:
        for draft in _drafts(site):
            if layer is next(each for each in _NAMES if each in draft.layers):
                yield draft.match()

    return find


def _layouts(site: Site) -> Iterable[Match]:
    pooled = {draft.pooled for draft in _drafts(site)}
    return (match for match in layouts.find(site) if pooled.isdisjoint(match.outputs))


@at(operators.activate_backward)
def _joined_gradients(site: Site, node: fx.Node) -> Match | None:
    """Where a map has two readers, their gradients can be added as they are read."""
    total: Any = node.args[0]
    views: list[fx.Node] = []
    while site.only_user(total) and total.target is not getitem and is_view(total):
        views.insert(0, total)
        total = total.args[0]
    if node.args[1] or total.target is not aten.add.Tensor or not site.only_user(total):
        return None
    terms = total.all_input_nodes
    if total.kwargs or [Spec.of(value(x)) for x in terms] != [Spec.of(value(total))] * 2:
        return None
    others = [x for x in node.args[2:] if isinstance(x, fx.Node)]

    def function(first: Tensor, second: Tensor, *operands: Tensor) -> list[Tensor]:
        for view in views:
            first, second = (call(view, (x, *view.args[1:]), {}) for x in (first, second))
        rest: Any = fx.map_arg(node.args[2:], dict(zip(others, operands, strict=True)).get)
        found = operators.activate_backward(first, second, *rest)
        return [found[position] for position in results(node)]

    saving = 2 * value(total).nbytes * BYTE
    return Match([*terms, *others], list(results(node).values()), function, saving)


_LIBRARIES = [operators.MAX_POOL, operators.DEPTHWISE, operators.POINTWISE, operators.NORMS]
ROWS = [
    *(
        Row(name, Stage.FORWARD, _chains(layer), _ERROR, _LIBRARIES[number:])
        for number, (layer, name) in enumerate(_NAMES.items())
    ),
    Row("joined gradients", Stage.FUSION, _joined_gradients, _ERROR, [operators.NORMS]),
    Row("channels last", Stage.FORWARD, _layouts, _ERROR),
]
